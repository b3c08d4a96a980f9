"""The gRPC contract, version 1, and its generated stubs."""
