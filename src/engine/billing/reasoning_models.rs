//! Remembers which models use tokens for reasoning that their responses do not show.

use foldhash::HashSet;
use parking_lot::RwLock;

/// The most models that are remembered as reasoning ones.
const MAX_REASONING_MODELS: usize = 4_096;

/// The models that have reported reasoning tokens since this process started. The text that such a
/// model has sent says little about what it has used.
#[derive(Default)]
pub struct ReasoningModels(RwLock<HashSet<String>>);

impl ReasoningModels {
    pub(in crate::engine) fn add(&self, model: &str) {
        if !self.may_contain(model) {
            self.0.write().insert(model.to_owned());
        }
    }

    /// Whether `model` may be a reasoning model. Once the set is full, this is true of every model.
    pub(in crate::engine) fn may_contain(&self, model: &str) -> bool {
        let models = self.0.read();
        models.len() >= MAX_REASONING_MODELS || models.contains(model)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn once_the_set_is_full_every_model_may_reason() {
        let models = ReasoningModels::default();
        (0..4_095).for_each(|number| models.add(&number.to_string()));
        assert!(models.may_contain("0") && !models.may_contain("plain"));
        (4_095..40_960).for_each(|number| models.add(&number.to_string()));
        assert!(models.may_contain("plain"));
        assert_eq!(models.0.read().len(), 4_096);
    }
}
