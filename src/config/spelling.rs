//! What a misspelt name was likely meant to be.

pub fn nearest<'n>(given: &str, known: impl Iterator<Item = &'n str>) -> Option<&'n str> {
    let given: String = given.to_ascii_lowercase().chars().take(64).collect();
    let scored = known.map(|name| {
        (
            strsim::damerau_levenshtein(&given, &name.to_ascii_lowercase()),
            name,
        )
    });
    scored
        .min()
        .filter(|(distance, name)| *distance <= name.len().div_ceil(4).min(3))
        .map(|(_, name)| name)
}

/// The likely fix for a name that is not among `known`.
pub fn suggest<'n>(given: &str, known: impl Iterator<Item = &'n str> + Clone) -> String {
    if let Some(name) = nearest(given, known.clone()) {
        return format!("did you mean `{name}`?");
    }
    let names: Vec<String> = known.take(24).map(|name| format!("`{name}`")).collect();
    if names.is_empty() {
        "none is declared".to_owned()
    } else {
        format!("the choices are {}", names.join(", "))
    }
}
