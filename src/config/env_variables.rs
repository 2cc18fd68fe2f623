//! The environment's variables in a file's values.

/// What to do about a variable that is not set and has no default.
#[derive(Clone, Copy, PartialEq)]
pub enum IfUnset {
    Fail,
    /// Use a text made from its name, which is valid as a secret, a name, a header's value or a host.
    StandIn,
}

/// Replaces `${VAR}` and `${VAR:-default}`; `$${` is a literal `${`. What a variable holds is not
/// searched again.
pub fn substitute(text: &str, if_unset: IfUnset) -> Result<String, (String, &'static str)> {
    let mut done = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        done.push_str(before);
        if before.ends_with('$') {
            done.push('{');
            rest = after;
            continue;
        }
        let malformed = || {
            (
                "this `${` is not followed by a valid variable".to_owned(),
                "write `${NAME}`, `${NAME:-default}`, or `$${` for a literal `${`",
            )
        };
        let (inside, tail) = after.split_once('}').ok_or_else(malformed)?;
        let (name, default) = inside
            .split_once(":-")
            .map_or((inside, None), |(name, default)| (name, Some(default)));
        if name.is_empty()
            || !name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        {
            return Err(malformed());
        }
        let value = std::env::var(name)
            .ok()
            .filter(|value| !value.is_empty() || default.is_none());
        let unset = || {
            (
                format!("the environment variable {name} is not set"),
                "set it, or write `${NAME:-default}`",
            )
        };
        let stand_in = || format!("{}.invalid", name.to_ascii_lowercase().replace('_', "-"));
        let value = value.or_else(|| default.map(str::to_owned));
        let value = value.or_else(|| (if_unset == IfUnset::StandIn).then(stand_in));
        done.push_str(&value.ok_or_else(unset)?);
        rest = tail;
    }
    Ok(done + rest)
}
