//! Cuts a URL or a `key=value` string into its pairs.

use outfall_core::text::nearest;
use percent_encoding::percent_decode_str;

use super::{Pairs, known_keys};

pub fn url_body(text: &str) -> Option<&str> {
    let (scheme, body) = text.trim_start().split_once("://")?;
    let is_postgres =
        ["postgres", "postgresql", "jdbc:postgresql"].iter().any(|known| scheme.eq_ignore_ascii_case(known));
    is_postgres.then_some(body)
}

pub fn read_pairs(text: &str) -> Result<Pairs, String> {
    let list = match url_body(text) {
        Some(body) => read_url(body.trim_end())?,
        None => read_keywords(text)?,
    };
    let mut pairs = Pairs::new();
    for (key, value) in list.into_iter().filter(|(_, value)| !value.is_empty()) {
        let key = key.to_ascii_lowercase();
        // It never lowers a mode that is named, and JDBC means more by it than libpq does.
        if key == "ssl" && value == "true" {
            let is_jdbc = text.trim_start().starts_with(['j', 'J']);
            pairs.entry("sslmode".into()).or_insert(if is_jdbc { "verify-full" } else { "require" }.into());
            continue;
        }
        if !known_keys().any(|known| known == key) {
            let hint = nearest(&key, known_keys())
                .map_or(String::new(), |near| format!(" (is it meant to be {near}?)"));
            return Err(format!("it has a parameter that Outfall does not know{hint}"));
        }
        if value.contains('\0') {
            return Err(format!("its {key} holds a NUL character"));
        }
        // These are quoted in errors, and sent or looked up in the clear.
        if !key.ends_with("password")
            && (value.to_ascii_lowercase().contains("password=") || value.contains("-----BEGIN"))
        {
            return Err(format!(
                "its {key} seems to hold a secret, so a value is missing, or a file's content stands for its path"
            ));
        }
        pairs.insert(key, value);
    }
    Ok(pairs)
}

/// More lenient than libpq, in that an unescaped `@`, `/` or `?` stays inside the password.
fn read_url(body: &str) -> Result<Vec<(String, String)>, String> {
    let starts_query = |(at, _): &(usize, &str)| {
        let rest = &body[at + 1..];
        !rest.contains('@')
            || rest.split_once('=').is_some_and(|(key, _)| known_keys().any(|known| known == key))
    };
    let (body, query) = body
        .match_indices('?')
        .find(starts_query)
        .map_or((body, ""), |(at, _)| (&body[..at], &body[at + 1..]));
    let (login, place) = body.rsplit_once('@').unwrap_or(("", body));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (servers, database) = place.split_once('/').unwrap_or((place, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = (servers.split(','))
        .map(|server| match server.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((address, rest)) => (address, rest.trim_start_matches(':')),
            None => server.split_once(':').unwrap_or((server, "")),
        })
        .unzip();
    if hosts.iter().any(|host| host.contains(['[', ']'])) {
        return Err("it has a [ or a ] in a host that is not an IPv6 address".into());
    }
    let (hosts, ports) =
        (hosts.join(","), if ports.concat().is_empty() { String::new() } else { ports.join(",") });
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

fn read_keywords(text: &str) -> Result<Vec<(String, String)>, String> {
    let (mut pairs, mut rest) = (Vec::new(), text.trim_start());
    while !rest.is_empty() {
        let (key, after) = (rest.split_once('='))
            .filter(|(key, _)| key.trim_end().chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
            .ok_or("it is neither a postgres:// URL nor a list of key=value pairs")?;
        let after = after.trim_start();
        let (mut chars, is_quoted) =
            after.strip_prefix('\'').map_or((after.chars(), false), |inner| (inner.chars(), true));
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
        pairs.push((key.trim_end().to_owned(), value));
        rest = chars.as_str().trim_start();
    }
    Ok(pairs)
}
