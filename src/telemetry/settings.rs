//! What a config says about the logs.

use std::path::PathBuf;

use tracing::Level;

#[derive(Clone, Debug)]
pub struct Settings {
    pub level: Level,
    pub json: bool,
    pub access: Access,
    pub file: Option<PathBuf>,
}

/// Which requests get a line in the access log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Access {
    Off,
    Refused,
    All,
}
