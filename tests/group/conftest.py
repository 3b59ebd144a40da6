import pytest

from tests.group.certificates import Authority
from tests.group.network import network


@pytest.fixture(scope="module")
def hosts():
    with network(3) as made:
        yield made


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """The `Tls` of a member, and of others that must not pass for one."""
    folder = tmp_path_factory.mktemp("certificates")
    ours, theirs = Authority(folder, "ours"), Authority(folder, "theirs")
    return {
        "member": ours.certify("member"),
        "uncertified": theirs.certify("uncertified", trusting=ours),
        "expired": ours.certify("expired", days=-1),
        "misnamed": ours.certify("misnamed", addresses=["127.0.0.9"]),
        "distrustful": ours.certify("distrustful", trusting=theirs),
        "under an intermediate": Authority(folder, "middle", ours).certify("under"),
    }
