"""Lets several NCCL ranks share one card.

NCCL refuses two ranks on one GPU only if it takes them to be on one host. With a host id for each
process they talk over loopback sockets, which shows correctness but never speed.
"""

import os

from .jobs import user_environment

_SITE_CUSTOMIZE = "import os\nos.environ['NCCL_HOSTID'] = f'process-{os.getpid()}'\n"


def one_card_environment(folder, **changes):
    """The environment for a launcher. Python runs a `sitecustomize` in every process it starts."""
    site = folder / "site"
    site.mkdir(parents=True)
    (site / "sitecustomize.py").write_text(_SITE_CUSTOMIZE)
    paths = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return user_environment(PYTHONPATH=paths, OMP_NUM_THREADS="1", **loopback, **changes)
