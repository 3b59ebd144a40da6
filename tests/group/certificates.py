"""Throwaway certificate authorities."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rpcbackends.rpc import Tls

_PEM = serialization.Encoding.PEM
_ADDRESSES = "127.0.0.1", "10.77.0.1", "10.77.0.2", "10.77.0.3"


def _name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


class Authority:
    def __init__(self, folder, name, parent=None):
        self._folder, self._name = folder, name
        self._key = ec.generate_private_key(ec.SECP256R1())
        is_authority = x509.BasicConstraints(True, None)
        self.path = (parent or self)._sign(name, self._key, is_authority, 1)

    def certify(self, name, days=1, trusting=None, addresses=_ADDRESSES):
        key = ec.generate_private_key(ec.SECP256R1())
        key_path = self._folder / f"{name}.key"
        form = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        key_path.write_bytes(key.private_bytes(_PEM, *form))
        names = [x509.IPAddress(ipaddress.ip_address(text)) for text in addresses]
        path = self._sign(name, key, x509.SubjectAlternativeName(names), days)
        return Tls((trusting or self).path, path, key_path)

    def _sign(self, name, key, extension, days):
        now = datetime.datetime.now(datetime.UTC)
        certificate = (
            x509.CertificateBuilder(_name(self._name), _name(name), key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(days=2))
            .not_valid_after(now + datetime.timedelta(days=days))
            .add_extension(extension, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        path = self._folder / f"{name}.pem"
        path.write_bytes(certificate.public_bytes(_PEM))
        return path
