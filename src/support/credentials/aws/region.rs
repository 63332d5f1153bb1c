//! Recognises the names of AWS regions, alone and inside host names.

/// Whether `text` has the form of a region's name, such as `us-east-1` or `us-gov-west-1`.
pub fn is_region(text: &str) -> bool {
    let Some((words, number)) = text.rsplit_once('-') else { return false };
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_lowercase());
    words.contains('-') && words.split('-').all(is_word) && number.parse::<u8>().is_ok()
}

/// Finds the region in an AWS host name. It is one of the two labels before the domain, because services
/// put the region and their own name in either order.
pub fn region_of(host: &str) -> Option<String> {
    let host = host.to_ascii_lowercase();
    let (labels, _) = host.split_once(".amazonaws.com").or_else(|| host.split_once(".api.aws"))?;
    labels.rsplit('.').take(2).find(|label| is_region(label)).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_region_is_read_from_an_aws_host_name() {
        for (host, expected) in [
            ("b-1.shop.ab12cd.c2.kafka.eu-west-1.amazonaws.com:9098", Some("eu-west-1")),
            ("boot-ab.c1.kafka-serverless.US-GOV-WEST-1.amazonaws.com:9098", Some("us-gov-west-1")),
            ("my-shop-1.ab12.us-east-2.rds.amazonaws.com", Some("us-east-2")),
            ("shop.ab12.rds.cn-north-1.amazonaws.com.cn", Some("cn-north-1")),
            ("db.us-east-1.example.com", None),
            ("127.0.0.1", None),
        ] {
            assert_eq!(super::region_of(host).as_deref(), expected, "{host}");
        }
    }
}
