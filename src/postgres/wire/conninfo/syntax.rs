//! Splits a URL or a `key=value` list into its parameters.

use outfall_core::text::closest_match;
use percent_encoding::percent_decode_str;

use super::parameters::{Parameters, is_known, known_keys};

/// Parses either form. A later value replaces an earlier one, and an empty value is ignored.
pub fn parse(text: &str) -> Result<Parameters, String> {
    let pairs = match url_body(text) {
        Some(body) => parse_url(body.trim_end())?,
        None => parse_keywords(text)?,
    };
    let mut parameters = Parameters::new();
    for (key, value) in pairs.into_iter().filter(|(_, value)| !value.is_empty()) {
        let key = key.to_ascii_lowercase();
        // `ssl=true` means `verify-full` in JDBC and `require` in libpq. It never overrides an explicit `sslmode`.
        if key == "ssl" && value == "true" {
            let is_jdbc = text.trim_start().starts_with(['j', 'J']);
            let mode = if is_jdbc { "verify-full" } else { "require" };
            parameters.entry("sslmode".into()).or_insert(mode.into());
            continue;
        }
        validate(&key, &value)?;
        parameters.insert(key, value);
    }
    Ok(parameters)
}

fn validate(key: &str, value: &str) -> Result<(), String> {
    if !is_known(key) {
        let hint = closest_match(key, known_keys())
            .map_or(String::new(), |near| format!(" (is it meant to be {near}?)"));
        return Err(format!("it has a parameter that Outfall does not know{hint}"));
    }
    if value.contains('\0') {
        return Err(format!("its {key} holds a NUL character"));
    }
    // Values other than passwords appear in errors, and are sent or looked up in cleartext. A secret gets into one
    // by mistake: in `user= password=x`, the user is `password=x`.
    let looks_secret = value.to_ascii_lowercase().contains("password=") || value.contains("-----BEGIN");
    if looks_secret && !key.ends_with("password") {
        return Err(format!(
            "its {key} seems to hold a secret, so a value is missing, or a file's content stands for its path"
        ));
    }
    Ok(())
}

/// Returns the text after `://`, or `None` if `text` is not a Postgres URL.
pub fn url_body(text: &str) -> Option<&str> {
    let (scheme, body) = text.trim_start().split_once("://")?;
    let is_postgres =
        ["postgres", "postgresql", "jdbc:postgresql"].iter().any(|known| scheme.eq_ignore_ascii_case(known));
    is_postgres.then_some(body)
}

/// Parses `user:password@host:port,host:port/database?key=value&key=value`, in which every part is optional.
/// Unlike libpq, this accepts an unescaped `@`, `/` or `?` in the password.
fn parse_url(body: &str) -> Result<Vec<(String, String)>, String> {
    let (body, query) = split_query(body);
    let (login, location) = body.rsplit_once('@').unwrap_or(("", body));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (servers, database) = location.split_once('/').unwrap_or((location, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = servers.split(',').map(split_port).unzip();
    if hosts.iter().any(|host| host.contains(['[', ']'])) {
        return Err("it has a [ or a ] in a host that is not an IPv6 address".into());
    }
    let hosts = hosts.join(",");
    let ports = if ports.iter().all(|port| port.is_empty()) { String::new() } else { ports.join(",") };
    let mut pairs = vec![
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", database),
    ];
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        pairs.push(parameter.split_once('=').ok_or("a parameter after its ? has no =")?);
    }
    let decode = |(key, value): (&str, &str)| match percent_decode_str(value).decode_utf8() {
        Ok(value) => Ok((key.to_owned(), value.into_owned())),
        Err(_) => Err("it has a % escape that is not UTF-8 (write a plain % as %25)".to_owned()),
    };
    pairs.into_iter().map(decode).collect()
}

/// Splits a URL at the `?` that starts its query. A `?` before an `@` is part of the password, unless a known key
/// follows it.
fn split_query(body: &str) -> (&str, &str) {
    for (index, _) in body.match_indices('?') {
        let query = &body[index + 1..];
        if !query.contains('@') || query.split_once('=').is_some_and(|(key, _)| is_known(key)) {
            return (&body[..index], query);
        }
    }
    (body, "")
}

/// Splits `host:port` or `[ipv6]:port`. The port is empty if there is none.
fn split_port(server: &str) -> (&str, &str) {
    match server.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((address, rest)) => (address, rest.trim_start_matches(':')),
        None => server.split_once(':').unwrap_or((server, "")),
    }
}

/// Parses `key=value key = 'quoted value'`. A backslash escapes the next character.
fn parse_keywords(text: &str) -> Result<Vec<(String, String)>, String> {
    let mut pairs = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let (key, after_key) = rest
            .split_once('=')
            .filter(|(key, _)| key.trim_end().chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
            .ok_or("it is neither a postgres:// URL nor a list of key=value pairs")?;
        let (value, after_value) = take_value(after_key.trim_start())?;
        pairs.push((key.trim_end().to_owned(), value));
        rest = after_value.trim_start();
    }
    Ok(pairs)
}

/// Returns the unescaped value at the start of `text`, and the text after it.
fn take_value(text: &str) -> Result<(String, &str), String> {
    let is_quoted = text.starts_with('\'');
    let mut chars = text.strip_prefix('\'').unwrap_or(text).chars();
    let mut value = String::new();
    loop {
        match chars.next() {
            Some('\\') => value.extend(chars.next()),
            Some('\'') if is_quoted => break,
            Some(c) if is_quoted || !c.is_whitespace() => value.push(c),
            None if is_quoted => return Err("it has a ' that is never closed".into()),
            _ => break,
        }
    }
    Ok((value, chars.as_str()))
}

/// Writes one parameter in `key=value` form, with quotes if the value needs them.
pub fn keyword_pair(key: &str, value: &str) -> String {
    if value.contains([' ', '\'', '\\']) {
        format!("{key}='{}'", value.replace('\\', r"\\").replace('\'', r"\'"))
    } else {
        format!("{key}={value}")
    }
}
