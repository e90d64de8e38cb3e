//! What the service reads from a certificate: its names and its end. No I/O.

use forebay_document::client_name;
use rustls::pki_types::CertificateDer;
use yasna::tags::TAG_UTCTIME;
use yasna::{ASN1Result, Tag};

/// Its DNS and URI alternative names. The common name is none, since name constraints do not bind it.
pub(crate) fn names(certificate: &CertificateDer) -> Vec<String> {
    let Ok(parsed) = webpki::EndEntityCert::try_from(certificate) else { return Vec::new() };
    let uris = parsed.valid_uri_names().filter(|uri| uri.contains("://"));
    parsed.valid_dns_names().chain(uris).map(client_name).collect()
}

/// When it expires, in Unix time.
pub(crate) fn not_after(certificate: &CertificateDer) -> Option<i64> {
    end_of_validity(certificate).ok()
}

/// RFC 5280, 4.1.
fn end_of_validity(certificate: &[u8]) -> ASN1Result<i64> {
    let elements = |der: &[u8]| yasna::parse_der(der, |it| it.collect_sequence_of(|it| it.read_der()));
    let element = |all: &[Vec<u8>], index: usize| all.get(index).cloned().unwrap_or_default();
    let signed = elements(&element(&elements(certificate)?, 0))?;
    let has_version =
        yasna::parse_der(&element(&signed, 0), |it| it.read_tagged_der())?.tag() == Tag::context(0);
    let validity = 3 + usize::from(has_version);
    yasna::parse_der(&element(&elements(&element(&signed, validity))?, 1), |it| {
        Ok(match it.lookahead_tag()? {
            TAG_UTCTIME => it.read_utctime()?.datetime().unix_timestamp(),
            _ => it.read_generalized_time()?.datetime().unix_timestamp(),
        })
    })
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DnType, KeyPair, SanType, date_time_ymd};

    use super::*;

    fn certificate(names: Vec<SanType>, year: i32) -> CertificateDer<'static> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::OrganizationName, "Example");
        params.distinguished_name.push(DnType::CommonName, "Common");
        (params.subject_alt_names, params.not_after) = (names, date_time_ymd(year, 1, 1));
        params.self_signed(&KeyPair::generate().unwrap()).unwrap().into()
    }

    #[test]
    fn only_alternative_names_count() {
        let dns = SanType::DnsName("A.example.com".try_into().unwrap());
        let uri = |text: &str| SanType::URI(text.try_into().unwrap());
        let both = certificate(vec![dns, uri("spiffe://example.com/Ops")], 2030);
        assert_eq!(names(&both), ["a.example.com", "spiffe://example.com/Ops"]);
        assert_eq!(names(&certificate(vec![SanType::IpAddress([192, 0, 2, 1].into())], 2030)), [""; 0]);
        assert_eq!(names(&certificate(vec![uri("a.example.com")], 2030)), [""; 0]);
    }

    #[test]
    fn both_forms_of_time_are_read() {
        assert_eq!(not_after(&certificate(Vec::new(), 2030)), Some(1_893_456_000));
        assert_eq!(not_after(&certificate(Vec::new(), 2100)), Some(4_102_444_800));
    }
}
