"""A mesh's three credential files: making them, and reading one with a clear word on what is wrong."""

import datetime
import logging
import os
import re
import secrets
import time
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.net.addresses import make_home

FORMAT_VERSION = 1
ROLES = ("authority", "client", "agent")
LIFETIME = datetime.timedelta(days=3650)
AUTHORITY_LIFETIME = 10 * LIFETIME  # It never leaves its folder, and everything depends on it.
WARNING_DAYS = 30
_RENEW = "run `jobmesh init --renew` where authority.pem is, and copy the new files"


class Credentials(NamedTuple):
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate
    authority: x509.Certificate

    def to_pem(self) -> bytes:
        pem = serialization.Encoding.PEM
        return (
            b"jobmesh credentials, format %d\n" % FORMAT_VERSION
            + self.key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
            + self.certificate.public_bytes(pem)
            + (self.authority.public_bytes(pem) if self.authority is not self.certificate else b"")
        )


def role_of(certificate: x509.Certificate) -> str:
    """The role is in the subject, not in the key usage, since either side of a link may be the one to dial."""
    units = certificate.subject.get_attributes_for_oid(NameOID.ORGANIZATIONAL_UNIT_NAME)
    return str(units[0].value) if units else "unknown"


def issue(role: str, authority: Credentials | None = None, lifetime: datetime.timedelta = LIFETIME) -> Credentials:
    """Makes credentials signed by `authority`, or with none a new mesh's authority."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role),
            # Unique, so that OpenSSL tells another mesh's certificate from a forged one.
            x509.NameAttribute(NameOID.COMMON_NAME, f"jobmesh {secrets.token_hex(8)}"),
        ]
    )
    now = datetime.datetime.now(datetime.timezone.utc)
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(authority.certificate.subject if authority else subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=2))  # for nodes whose clocks are behind
        .not_valid_after(now + lifetime)
        .add_extension(x509.BasicConstraints(ca=authority is None, path_length=None), critical=True)
    )
    if authority:
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
        builder = builder.add_extension(usage, critical=False)
    certificate = builder.sign(authority.key if authority else key, hashes.SHA256())
    return Credentials(key, certificate, authority.certificate if authority else certificate)


def create_mesh(folder: str) -> list[str]:
    """Writes the three files and returns their paths. Touches nothing if any of them exists."""
    paths = [os.path.join(folder, f"{role}.pem") for role in ROLES]
    if present := [path for path in paths if os.path.lexists(path)]:
        raise JobmeshError(
            f"{present[0]} exists already, and credentials are never overwritten; "
            "for a second mesh, set JOBMESH_HOME to another folder"
        )
    make_home(folder)
    authority = issue("authority", lifetime=AUTHORITY_LIFETIME)
    contents = [authority, issue("client", authority), issue("agent", authority)]
    _write_all(folder, dict(zip(paths, contents, strict=True)))
    return paths


def renew_mesh(folder: str) -> list[str]:
    """Replaces the client's and the agent's files. The old ones work beside the new until they expire."""
    authority = load(os.path.join(folder, "authority.pem"), "authority")
    paths = {os.path.join(folder, f"{role}.pem"): issue(role, authority) for role in ROLES[1:]}
    suffix = f".{secrets.token_hex(4)}.new"
    _write_all(folder, {path + suffix: credentials for path, credentials in paths.items()})
    for path in paths:
        os.replace(path + suffix, path)
    return list(paths)


def _write_all(folder: str, files: dict[str, Credentials]) -> None:
    written = []
    try:
        for path, credentials in files.items():
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                written.append(path)
                file.write(credentials.to_pem())
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        for path in written:
            os.unlink(path)
        raise JobmeshError(f"cannot write credentials in {folder}: {error.strerror}") from None


def load(path: str, role: str) -> Credentials:
    try:
        with open(path, "rb") as file:
            pem = file.read(2**16)
    except FileNotFoundError:
        advice = f"run `jobmesh init` once, or copy the mesh's {role}.pem there"
        if role == "authority":
            advice = "renew them where `jobmesh init` was first run"
        raise JobmeshError(f"no credentials at {path}: {advice}") from None
    except OSError as error:
        raise JobmeshError(f"cannot read the credentials {path}: {error.strerror}") from None
    version = re.search(rb"jobmesh credentials, format (\d{1,9})", pem)
    if version and int(version[1]) > FORMAT_VERSION:
        raise JobmeshError(f"the credentials {path} were made by a newer jobmesh: upgrade this one")
    try:
        key = serialization.load_pem_private_key(pem, None)
        certificates = x509.load_pem_x509_certificates(pem)
        certificate, authority = certificates[0], certificates[-1]
        certificate.verify_directly_issued_by(authority)
        if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != certificate.public_key():
            raise ValueError
        authority.verify_directly_issued_by(authority)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
        raise JobmeshError(
            f"{path} does not hold a key, its certificate and the authority's certificate: "
            f"copy the mesh's {role}.pem again"
        ) from None
    if role_of(certificate) != role:
        raise JobmeshError(f"{path} holds the {role_of(certificate)}'s certificate, where {role}.pem is needed")
    now = datetime.datetime.now(datetime.timezone.utc)
    if now > certificate.not_valid_after_utc:
        raise JobmeshError(f"the certificate in {path} expired on {certificate.not_valid_after_utc:%Y-%m-%d}: {_RENEW}")
    if now < certificate.not_valid_before_utc:
        raise JobmeshError(f"the certificate in {path} is not valid yet: check this machine's clock")
    if warning := expiry_warning(f"the certificate in {path}", certificate.not_valid_after_utc.timestamp()):
        logging.getLogger("jobmesh").warning("jobmesh: %s", warning)
    return Credentials(key, certificate, authority)


def expiry_warning(what: str, expires: float) -> str:
    days = int((expires - time.time()) // 86400)
    return f"{what} expires in {days} days: {_RENEW}" if days < WARNING_DAYS else ""
