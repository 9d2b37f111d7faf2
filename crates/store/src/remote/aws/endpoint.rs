//! Finds the endpoints that AWS's settings name, for S3 and for the services that issue
//! credentials.

use reqwest::Url;
use trainio_core::{Error, Result};

use super::profiles::Profiles;
use super::{DEFAULT_REGION, ENDPOINT, METADATA_ENDPOINT, REGION};
use crate::remote::values::{
    ADDRESSING_STYLE, FROM_PROFILE, USE_ACCELERATE, USE_DUALSTACK, USE_FIPS, Values, is_on, is_true,
};

const STS_ENDPOINT: &str = "aws_endpoint_url_sts";
const IPV6_METADATA_ENDPOINT: &str = "http://[fd00:ec2::254]";
/// The start of a region's name, and the domain of its partition.
const DOMAINS: [(&str, &str); 6] = [
    ("cn-", "amazonaws.com.cn"),
    ("eusc-", "amazonaws.eu"),
    ("us-iso-", "c2s.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov"),
    ("us-isof-", "csp.hci.ic.gov"),
    ("eu-isoe-", "cloud.adc-e.uk"),
];

/// Adds the profile's settings for S3 to `values`. Returns the variables from which aws-config
/// finds the other services, such as STS and SSO.
pub(super) fn add_servers(
    values: &mut Values,
    options: &Values,
    variables: &Values,
    profiles: &Profiles,
) -> Result<Values> {
    let variable = |name: &str| variables.get(name).map(String::as_str);
    let setting =
        |name: &str| variable(&format!("AWS_{}", name.to_uppercase())).or(profiles.get(name));
    let ignores_endpoints = setting("ignore_configured_endpoint_urls").is_some_and(is_true);
    if ignores_endpoints {
        for (name, of_object_store) in [(ENDPOINT, variable("AWS_ENDPOINT")), (STS_ENDPOINT, None)]
        {
            let kept = options.get(name).map(String::as_str).or(of_object_store);
            values.remove(name);
            values.extend(kept.map(|url| (name.to_owned(), url.to_owned())));
        }
    }
    let endpoint_of = |service: &str| {
        let own = variable(&format!("AWS_ENDPOINT_URL_{}", service.to_uppercase()));
        let url = own.or(variable("AWS_ENDPOINT_URL")).or(profiles.endpoint(service));
        url.filter(|_| !ignores_endpoints)
    };

    let is_ipv6 = setting("ec2_metadata_service_endpoint_mode")
        .is_some_and(|mode| mode.eq_ignore_ascii_case("ipv6"));
    let metadata = setting("ec2_metadata_service_endpoint");
    let metadata = metadata.or(is_ipv6.then_some(IPV6_METADATA_ENDPOINT));
    let dualstack = profiles.of_s3("use_dualstack_endpoint");
    let found = [
        (ENDPOINT, endpoint_of("s3")),
        (REGION, profiles.get("region")),
        (ADDRESSING_STYLE, profiles.of_s3("addressing_style")),
        (USE_ACCELERATE, profiles.of_s3("use_accelerate_endpoint")),
        (USE_DUALSTACK, profiles.get("use_dualstack_endpoint").or(dualstack)),
        (USE_FIPS, profiles.get("use_fips_endpoint")),
        (METADATA_ENDPOINT, metadata.map(|url| url.trim_end_matches('/'))),
    ];
    let mut added = Vec::new();
    for (name, value) in found {
        if let Some(value) = value.filter(|_| !values.contains_key(name)) {
            values.insert(name.to_owned(), value.to_owned());
            added.push(name);
        }
    }
    values.extend((!added.is_empty()).then(|| (FROM_PROFILE.to_owned(), added.join(" "))));
    if values.get(ADDRESSING_STYLE).is_some_and(|it| !["auto", "path", "virtual"].contains(&&**it))
    {
        return Err(Error::usage("`addressing_style` must be `auto`, `path` or `virtual`"));
    }

    let value = |name| values.get(name).map(String::as_str);
    let switch = |name| Some(if is_on(values, name) { "true" } else { "false" });
    let services = [
        ("HOME", variable("HOME")),
        ("AWS_REGION", value(REGION).or(Some(DEFAULT_REGION))),
        ("AWS_USE_FIPS_ENDPOINT", switch(USE_FIPS)),
        ("AWS_USE_DUALSTACK_ENDPOINT", switch(USE_DUALSTACK)),
        ("AWS_ENDPOINT_URL_STS", value(STS_ENDPOINT).or(endpoint_of("sts"))),
        ("AWS_ENDPOINT_URL_SSO", endpoint_of("sso")),
        ("AWS_ENDPOINT_URL_SSO_OIDC", endpoint_of("sso_oidc")),
        ("AWS_EC2_METADATA_DISABLED", Some("true")),
    ];
    Ok(services.into_iter().filter_map(|(name, it)| Some((name.into(), it?.into()))).collect())
}

/// The endpoint to give object_store, and whether its host name includes the bucket. `None` leaves
/// the choice to object_store, which knows only the plain endpoints of AWS's main partition.
pub(in crate::remote) fn bucket_endpoint(values: &Values, bucket: &str) -> Option<(String, bool)> {
    let style = values.get(ADDRESSING_STYLE).map_or("auto", String::as_str);
    // With this option of object_store, an endpoint names the bucket already.
    let is_virtual_already = is_on(values, "aws_virtual_hosted_style_request");
    let (endpoint, prefers_host) = match values.get(ENDPOINT) {
        Some(_) if is_virtual_already => return None,
        Some(endpoint) => (endpoint.clone(), style == "virtual"),
        None if is_on(values, "aws_s3_express") => return None,
        None => {
            let region = values.get(REGION).map_or(DEFAULT_REGION, String::as_str);
            let domain = DOMAINS.iter().find(|(start, _)| region.starts_with(start));
            let domain = domain.map_or("amazonaws.com", |(_, domain)| domain);
            let stack = if is_on(values, USE_DUALSTACK) { ".dualstack" } else { "" };
            let (fips, accelerate) = (is_on(values, USE_FIPS), is_on(values, USE_ACCELERATE));
            let host = match (fips, accelerate) {
                (true, _) => format!("s3-fips{stack}.{region}"),
                (_, true) => format!("s3-accelerate{stack}"),
                _ => format!("s3{stack}.{region}"),
            };
            let needs_host = fips && style != "path" || accelerate;
            (
                format!("https://{host}.{domain}"),
                style == "virtual" || is_virtual_already || needs_host,
            )
        }
    };
    let url = Url::parse(&endpoint).ok()?;
    // A bucket name with a dot would not match the server's TLS certificate.
    let is_allowed = |it: char| {
        it.is_ascii_lowercase()
            || it.is_ascii_digit()
            || it == '-'
            || it == '.' && url.scheme() == "http"
    };
    let fits = url.domain().is_some()
        && (3..=63).contains(&bucket.len())
        && bucket.chars().all(is_allowed);
    Some(match prefers_host && fits {
        true => (endpoint.trim_end_matches('/').replacen("://", &format!("://{bucket}."), 1), true),
        false => (endpoint, false),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hosts are botocore's. Where it puts the bucket in the host by default, we use the path.
    #[test]
    fn aws_settings_name_botocores_hosts() {
        let host = |region: &str, bucket, settings: &[(&str, &str)]| {
            let all = settings.iter().copied().chain([(REGION, region)]);
            let values = all.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
            bucket_endpoint(&values, bucket).unwrap().0.replace("https://", "")
        };
        let (fips, dualstack) = ((USE_FIPS, "true"), (USE_DUALSTACK, "true"));
        let (in_host, accelerate) = ((ADDRESSING_STYLE, "virtual"), (USE_ACCELERATE, "true"));
        assert_eq!(host("cn-north-1", "data", &[]), "s3.cn-north-1.amazonaws.com.cn");
        assert_eq!(host("eu-west-1", "data", &[in_host]), "data.s3.eu-west-1.amazonaws.com");
        assert_eq!(host("eu-west-1", "a.b.c", &[in_host]), "s3.eu-west-1.amazonaws.com");
        assert_eq!(host("eu-west-1", "data", &[accelerate]), "data.s3-accelerate.amazonaws.com");
        assert_eq!(
            host("us-east-2", "data", &[fips, dualstack]),
            "data.s3-fips.dualstack.us-east-2.amazonaws.com"
        );
    }
}
