from batchwell.cli import main

main()
