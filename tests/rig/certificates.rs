//! Creates TLS certificates and keys for tests.

use openssl::asn1::{Asn1Integer, Asn1Time};
use openssl::bn::BigNum;
use openssl::ec::{EcGroup, EcKey};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkcs12::Pkcs12;
use openssl::pkey::{PKey, Private};
use openssl::ssl::{SslAcceptor, SslMethod};
use openssl::stack::Stack;
use openssl::symm::Cipher;
use openssl::x509::extension::{BasicConstraints, SubjectAlternativeName};
use openssl::x509::{X509, X509Name};

/// A certificate and its private key.
pub struct Certificate {
    /// The certificate, followed by any intermediate certificates. The root is not included.
    pub pem: String,
    x509: X509,
    key: PKey<Private>,
    is_root: bool,
}

impl Certificate {
    /// Creates a root certificate authority.
    pub fn authority(name: &str) -> Certificate {
        Certificate::create(None, name, None, 2)
    }

    pub fn self_signed(name: &str, alt_names: &[&str]) -> Certificate {
        Certificate::create(None, name, Some(alt_names), 2)
    }

    /// Creates an intermediate authority that this authority signs.
    pub fn intermediate(&self, name: &str) -> Certificate {
        Certificate::create(Some(self), name, None, 2)
    }

    /// Creates a certificate that this authority signs. `name` is the common name, and `alt_names` are the host
    /// names and IP addresses for its subject alternative names.
    pub fn issue(&self, name: &str, alt_names: &[&str]) -> Certificate {
        Certificate::create(Some(self), name, Some(alt_names), 2)
    }

    pub fn issue_expired(&self, name: &str, alt_names: &[&str]) -> Certificate {
        Certificate::create(Some(self), name, Some(alt_names), -1)
    }

    /// The private key in PKCS #8 format, encrypted if there is a `password`.
    pub fn key_pem(&self, password: Option<&str>) -> String {
        let pem = match password {
            Some(password) => {
                self.key.private_key_to_pem_pkcs8_passphrase(Cipher::aes_128_cbc(), password.as_bytes())
            }
            None => self.key.private_key_to_pem_pkcs8(),
        };
        String::from_utf8(pem.unwrap()).unwrap()
    }

    /// The certificate with its intermediates and its key, in PKCS#12 format.
    pub fn pkcs12(&self, alias: &str, password: &str) -> Vec<u8> {
        let mut intermediates = Stack::new().unwrap();
        for intermediate in X509::stack_from_pem(self.pem.as_bytes()).unwrap().into_iter().skip(1) {
            intermediates.push(intermediate).unwrap();
        }
        let mut archive = Pkcs12::builder();
        archive.name(alias).pkey(&self.key).cert(&self.x509).ca(intermediates);
        archive.build2(password).unwrap().to_der().unwrap()
    }

    /// The server side of TLS connections with this certificate.
    pub fn acceptor(&self) -> SslAcceptor {
        let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server()).unwrap();
        acceptor.set_certificate(&self.x509).unwrap();
        acceptor.set_private_key(&self.key).unwrap();
        acceptor.build()
    }

    /// Creates an authority if `alt_names` is `None`. The certificate is self-signed if there is no `issuer`, and
    /// has already expired if `valid_for_days` is negative.
    fn create(
        issuer: Option<&Certificate>,
        name: &str,
        alt_names: Option<&[&str]>,
        valid_for_days: i64,
    ) -> Certificate {
        let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1).unwrap();
        let key = PKey::from_ec_key(EcKey::generate(&curve).unwrap()).unwrap();
        let days_from_now =
            |offset: i64| Asn1Time::from_unix(jiff::Timestamp::now().as_second() + offset * 86_400).unwrap();
        let mut subject = X509Name::builder().unwrap();
        subject.append_entry_by_text("CN", name).unwrap();
        let subject = subject.build();
        let serial_number = BigNum::from_u32(fastrand::u32(1..)).unwrap();
        let mut x509 = X509::builder().unwrap();
        x509.set_version(2).unwrap();
        x509.set_serial_number(&Asn1Integer::from_bn(&serial_number).unwrap()).unwrap();
        x509.set_subject_name(&subject).unwrap();
        x509.set_issuer_name(issuer.map_or(&subject, |issuer| issuer.x509.subject_name())).unwrap();
        x509.set_not_before(&days_from_now(-2)).unwrap();
        x509.set_not_after(&days_from_now(valid_for_days)).unwrap();
        x509.set_pubkey(&key).unwrap();
        match alt_names {
            None => x509.append_extension(BasicConstraints::new().critical().ca().build().unwrap()).unwrap(),
            Some([]) => {}
            Some(names) => {
                let mut extension = SubjectAlternativeName::new();
                for name in names {
                    if name.parse::<std::net::IpAddr>().is_ok() {
                        extension.ip(name)
                    } else {
                        extension.dns(name)
                    };
                }
                x509.append_extension(extension.build(&x509.x509v3_context(None, None)).unwrap()).unwrap();
            }
        }
        x509.sign(issuer.map_or(&key, |issuer| &issuer.key), MessageDigest::sha256()).unwrap();
        let x509 = x509.build();
        let chain = match issuer {
            Some(issuer) if !issuer.is_root => issuer.pem.as_str(),
            _ => "",
        };
        let pem = String::from_utf8(x509.to_pem().unwrap()).unwrap() + chain;
        Certificate { pem, x509, key, is_root: issuer.is_none() }
    }
}
