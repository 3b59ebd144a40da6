import datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rpcbackends.service import ReturnCode, Tls
from tests.service.support import X, code_of, echo

NAME = "service.test"


def self_signed(path):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string(f"CN={path.name}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(NAME)]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    files = {"certificate": path, "private_key": path.with_suffix(".key")}
    files["certificate"].write_bytes(certificate.public_bytes(pem))
    files["private_key"].write_bytes(
        key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
    )
    return files


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_admits_only_the_right_certificates(mutual, tmp_path, serve, connect):
    ours, theirs = self_signed(tmp_path / "server"), self_signed(tmp_path / "client")
    server = serve(
        {"f": echo}, tls=Tls(**ours, trusted=theirs["certificate"] if mutual else None)
    )
    trusting = {"trusted": ours["certificate"], "server_name": NAME}
    for tls, works in [
        (Tls(**trusting, **theirs), True),
        (Tls(**trusting), not mutual),
        (Tls(trusted=theirs["certificate"], server_name=NAME, **theirs), False),
        (None, False),
    ]:
        code = code_of(connect(server, tls=tls).module("f"), X)
        assert code is (ReturnCode.SUCCESS if works else ReturnCode.UNAVAILABLE)
