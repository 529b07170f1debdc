//! TLS for Postgres: whom to trust, and a client's own certificate.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::{self, PemObject as _};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use x509_cert::Certificate;
use x509_cert::der::oid::db::{rfc4519, rfc5280};
use x509_cert::der::{Decode as _, Encode as _};

use super::url::TlsSettings;
use crate::journal::StoreError;

pub(super) fn config(settings: &TlsSettings) -> Result<ClientConfig, StoreError> {
    let named = match &settings.roots {
        Some(path) => read_certificates("sslrootcert", path)?,
        None => Vec::new(),
    };
    let mut config = crate::tls::config(&named);
    // A server asks for this under `sslnegotiation=direct`.
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    let provider = config.crypto_provider().clone();

    if let Some((certificate, key)) = &settings.identity {
        let chain = read_certificates("sslcert", certificate)?;
        let der = PrivateKeyDer::from_pem_file(key);
        let der = der.map_err(|error| unreadable("sslkey", key, without_content(error)))?;
        let signer = provider.key_provider.load_private_key(der);
        let signer = signer.map_err(|error| unreadable("sslkey", key, error))?;
        let identity = SingleCertAndKey::from(CertifiedKey::new(chain, signer));
        config.client_auth_cert_resolver = Arc::new(identity);
    }
    if let Some(path) = &settings.roots {
        let roots = Arc::new(crate::tls::roots(&named));
        let issued = WebPkiServerVerifier::builder_with_provider(roots, provider.clone()).build();
        let verifier = Verifier {
            issued: issued.map_err(|error| unreadable("sslrootcert", path, error))?,
            named,
            is_verify_full: settings.is_verify_full,
            algorithms: provider.signature_verification_algorithms,
        };
        let verifier = Arc::new(verifier);
        config.dangerous().set_certificate_verifier(verifier);
    }
    Ok(config)
}

fn unreadable(parameter: &str, path: &Path, problem: impl std::fmt::Display) -> StoreError {
    let path = path.display();
    StoreError::Location(format!("cannot read {parameter} {path}: {problem}"))
}

/// The parser's other messages quote the file.
fn without_content(error: pem::Error) -> String {
    match error {
        pem::Error::Io(error) => error.to_string(),
        _ => "it holds no unencrypted private key in PEM form".into(),
    }
}

fn read_certificates(
    parameter: &str,
    path: &Path,
) -> Result<Vec<CertificateDer<'static>>, StoreError> {
    let certificates: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| unreadable(parameter, path, error))?;
    if certificates.is_empty() {
        let problem = "it holds no certificate in PEM form";
        return Err(unreadable(parameter, path, problem));
    }
    Ok(certificates)
}

/// Trusts what the usual check trusts, and a server whose own certificate is in `sslrootcert`.
///
/// `openssl req -x509` makes a certificate that is marked as a CA's and has only a common name. The usual check takes
/// neither from a server.
#[derive(Debug)]
struct Verifier {
    issued: Arc<WebPkiServerVerifier>,
    named: Vec<CertificateDer<'static>>,
    is_verify_full: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// The certificate, if it is one of the named ones byte for byte.
    fn as_named(&self, der: &CertificateDer<'_>) -> Option<Certificate> {
        let named = self.named.iter().find(|named| named[..] == der[..])?;
        Certificate::from_der(named).ok()
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(certificate) = self.as_named(der) else {
            return self
                .issued
                .verify_server_cert(der, intermediates, host, ocsp, now);
        };
        let validity = certificate.tbs_certificate.validity;
        if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
            return Err(CertificateError::NotValidYet.into());
        }
        if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
            return Err(CertificateError::Expired.into());
        }
        // The handshake proves that the server has this certificate's key, which no host name adds to.
        if self.is_verify_full {
            check_host_name(der, &certificate, host)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.issued.verify_tls12_signature(message, der, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let Some(certificate) = self.as_named(der) else {
            return self.issued.verify_tls13_signature(message, der, signature);
        };
        // The usual check cannot read the key of an X.509 version 1 certificate, which `openssl x509 -req` makes.
        let key = certificate.tbs_certificate.subject_public_key_info.to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?;
        verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.issued.supported_verify_schemes()
    }
}

/// As in libpq, the common name counts if there are no alternative names.
fn check_host_name(
    der: &CertificateDer<'_>,
    certificate: &Certificate,
    host: &ServerName<'_>,
) -> Result<(), Error> {
    let fields = &certificate.tbs_certificate;
    let mut extensions = fields.extensions.iter().flatten();
    if extensions.any(|extension| extension.extn_id == rfc5280::ID_CE_SUBJECT_ALT_NAME) {
        return verify_server_name(&ParsedCertificate::try_from(der)?, host);
    }
    let presented: Vec<_> = (fields.subject.0.iter())
        .flat_map(|part| part.0.iter())
        .filter(|attribute| attribute.oid == rfc4519::COMMON_NAME)
        .map(|attribute| String::from_utf8_lossy(attribute.value.value()).into_owned())
        .collect();
    let wanted = host.to_str();
    if presented
        .iter()
        .any(|name| name.eq_ignore_ascii_case(&wanted))
    {
        return Ok(());
    }
    let expected = host.to_owned();
    Err(CertificateError::NotValidForNameContext {
        expected,
        presented,
    }
    .into())
}
