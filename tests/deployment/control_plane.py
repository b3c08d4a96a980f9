"""A real Kubernetes control plane on loopback. It has no kubelet, so pods are made and scheduled, but never run."""

import contextlib
import json
import secrets
import subprocess

from tests.support import eventually, free_address

PROGRAMS = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "openssl"]
_CONTROLLERS = (
    "daemonset,endpointslice,job,persistentvolume-binder,resource-claim-controller,serviceaccount,statefulset"
)


class Kubectl:
    def __init__(self, folder, namespace="default"):
        self._folder, self._namespace = folder, namespace

    def run(self, *arguments, stdin=None):
        options = [f"--kubeconfig={self._folder}/config", f"--cache-dir={self._folder}", f"-n={self._namespace}"]
        return subprocess.run(["kubectl", *options, *arguments], input=stdin, capture_output=True, text=True)

    def __call__(self, *arguments, stdin=None):
        """Its output. It must succeed without a warning."""
        result = self.run(*arguments, stdin=stdin)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def create(self, kind, name, **fields):
        self(
            "create", "-f=-", stdin=json.dumps({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}} | fields)
        )

    def get(self, kind, selector=""):
        return json.loads(self("get", kind, f"--selector={selector}", "--output=json"))["items"]

    def in_new_namespace(self, name):
        self.create("Namespace", name)
        inside = Kubectl(self._folder, name)
        eventually(lambda: inside.get("serviceaccounts"), 120)  # no pod is admitted before
        return inside


@contextlib.contextmanager
def control_plane(folder):
    """Yields its Kubectl. Each program's log is in the folder."""
    etcd, peers, api, token = (
        f"http://{free_address()}",
        f"http://{free_address()}",
        free_address(),
        secrets.token_hex(),
    )
    subprocess.run(["openssl", "genrsa", "-out", "accounts.key"], cwd=folder, check=True)
    (folder / "tokens.csv").write_text(f"{token},admin,1\n")
    cluster = {"server": f"https://{api}", "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))
    kubectl = Kubectl(folder)

    with contextlib.ExitStack() as stack:

        def start(*command):
            with (folder / f"{command[0]}.log").open("w") as log:
                process = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
            stack.callback(process.kill)

        start("etcd", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}", f"--listen-peer-urls={peers}")
        start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            f"--secure-port={api.split(':')[1]}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # it refuses a loopback address
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--anonymous-auth=false",
            "--service-account-issuer=test",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--disable-admission-plugins=TaintNodesByCondition",  # it keeps pods off a node until its kubelet reports
        )
        eventually(lambda: kubectl.run("get", "--raw=/readyz").returncode == 0, 120)
        options = "--kubeconfig=config", "--leader-elect=false", "--secure-port=0"
        start("kube-controller-manager", *options, f"--controllers={_CONTROLLERS}")
        start("kube-scheduler", *options)
        yield kubectl
