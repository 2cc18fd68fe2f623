//! Patterns with `*` in them.

/// Text in which `*` stands for any run of characters.
#[derive(Clone, Debug)]
pub struct Glob {
    pattern: String,
    any_case: bool,
}

impl Glob {
    pub fn exact_case(pattern: &str) -> Glob {
        Glob {
            pattern: pattern.to_owned(),
            any_case: false,
        }
    }

    pub fn any_case(pattern: &str) -> Glob {
        Glob {
            pattern: pattern.to_owned(),
            any_case: true,
        }
    }

    pub fn as_str(&self) -> &str {
        &self.pattern
    }

    pub fn matches(&self, text: &[u8]) -> bool {
        let same = |a: &[u8], b: &[u8]| {
            if self.any_case {
                a.eq_ignore_ascii_case(b)
            } else {
                a == b
            }
        };
        let mut pieces = self.pattern.as_bytes().split(|&byte| byte == b'*');
        let first = pieces.next().unwrap_or_default();
        let Some(last) = pieces.next_back() else {
            return same(first, text);
        };
        let Some(end) = text
            .len()
            .checked_sub(last.len())
            .filter(|&end| end >= first.len())
        else {
            return false;
        };
        let mut middle = &text[first.len()..end];
        same(first, &text[..first.len()])
            && same(last, &text[end..])
            && pieces.filter(|piece| !piece.is_empty()).all(|piece| {
                let found = middle
                    .windows(piece.len())
                    .position(|window| same(window, piece));
                found
                    .inspect(|at| middle = &middle[at + piece.len()..])
                    .is_some()
            })
    }
}

#[cfg(test)]
mod tests {
    use super::Glob;

    #[test]
    fn a_star_matches_any_run() {
        for (pattern, text, expected) in [
            ("*", "", true),
            ("*bot*", "GoogleBot/2.1", true),
            ("*bot*", "bo t", false),
            ("*.example.com", "a.b.example.com", true),
            ("*.example.com", "example.com", false),
            ("ab*ba", "aba", false),
            ("a*b*b*c", "abbc", true),
            ("a*b*b*c", "abc", false),
            ("a?", "ab", false),
        ] {
            assert_eq!(
                Glob::any_case(pattern).matches(text.as_bytes()),
                expected,
                "{pattern} {text}"
            );
        }
        assert!(!Glob::exact_case("pro").matches(b"Pro"));
    }
}
