//! Reads the `[aws]` section, which says whose credentials sign the logins to Amazon MSK and RDS.

use crate::config::section::{Field, Section};
use crate::support::credentials::aws;

pub fn read_aws(mut section: Section<'_>) -> aws::Settings {
    let region = section.get("region").and_then(|field| read_region(&field));
    let profile = section.text("profile");
    let role_arn = section.get("role_arn").and_then(|field| read_role_arn(&field));
    section.finish();
    aws::Settings { region, profile, role_arn }
}

fn read_region(field: &Field<'_>) -> Option<String> {
    let region = field.text()?.to_ascii_lowercase();
    if !aws::is_region(&region) {
        return field.refuse("is not a region", "Write it like us-east-1.");
    }
    Some(region)
}

fn read_role_arn(field: &Field<'_>) -> Option<String> {
    let arn = field.text()?;
    if !arn.starts_with("arn:") || !arn.contains(":role/") {
        return field.refuse("is not a role's ARN", "Write it like arn:aws:iam::123456789012:role/outfall.");
    }
    Some(arn)
}
