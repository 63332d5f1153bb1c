//! Certificates that are made for one test.

use openssl::asn1::{Asn1Integer, Asn1Time};
use openssl::bn::BigNum;
use openssl::ec::{EcGroup, EcKey};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::symm::Cipher;
use openssl::x509::extension::{BasicConstraints, SubjectAlternativeName};
use openssl::x509::{X509, X509Name};

pub struct Certificate {
    /// With any intermediates.
    pub pem: String,
    x509: X509,
    key: PKey<Private>,
    is_root: bool,
}

impl Certificate {
    pub fn authority(name: &str) -> Certificate {
        Certificate::make(None, name, None, 2)
    }

    pub fn self_signed(name: &str, other_names: &[&str]) -> Certificate {
        Certificate::make(None, name, Some(other_names), 2)
    }

    pub fn intermediate(&self, name: &str) -> Certificate {
        Certificate::make(Some(self), name, None, 2)
    }

    /// `other_names` are host names and IP addresses.
    pub fn issue(&self, name: &str, other_names: &[&str]) -> Certificate {
        Certificate::make(Some(self), name, Some(other_names), 2)
    }

    pub fn issue_expired(&self, name: &str, other_names: &[&str]) -> Certificate {
        Certificate::make(Some(self), name, Some(other_names), -1)
    }

    pub fn key_pem(&self, password: Option<&str>) -> String {
        let pem = match password {
            Some(password) => {
                self.key.private_key_to_pem_pkcs8_passphrase(Cipher::aes_128_cbc(), password.as_bytes())
            }
            None => self.key.private_key_to_pem_pkcs8(),
        };
        String::from_utf8(pem.unwrap()).unwrap()
    }

    /// Without `other_names` it is an authority.
    fn make(
        issuer: Option<&Certificate>,
        name: &str,
        other_names: Option<&[&str]>,
        days: i64,
    ) -> Certificate {
        let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1).unwrap();
        let key = PKey::from_ec_key(EcKey::generate(&curve).unwrap()).unwrap();
        let day =
            |offset: i64| Asn1Time::from_unix(jiff::Timestamp::now().as_second() + offset * 86_400).unwrap();
        let (mut subject, mut x509) = (X509Name::builder().unwrap(), X509::builder().unwrap());
        subject.append_entry_by_text("CN", name).unwrap();
        let subject = subject.build();
        x509.set_version(2).unwrap();
        x509.set_serial_number(
            &Asn1Integer::from_bn(&BigNum::from_u32(fastrand::u32(1..)).unwrap()).unwrap(),
        )
        .unwrap();
        x509.set_subject_name(&subject).unwrap();
        x509.set_issuer_name(issuer.map_or(&subject, |issuer| issuer.x509.subject_name())).unwrap();
        x509.set_not_before(&day(-2)).unwrap();
        x509.set_not_after(&day(days)).unwrap();
        x509.set_pubkey(&key).unwrap();
        match other_names {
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
        let (x509, chain) =
            (x509.build(), issuer.filter(|issuer| !issuer.is_root).map_or("", |issuer| &issuer.pem));
        let pem = String::from_utf8(x509.to_pem().unwrap()).unwrap() + chain;
        Certificate { pem, x509, key, is_root: issuer.is_none() }
    }
}
