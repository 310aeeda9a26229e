/// The result of migrating a store's format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MigrationReport {
    /// The number of the last migration that the store had before; 0 if it had no schema.
    pub previous_version: u32,
    /// The number of the last migration that it has now.
    pub version: u32,
}

impl MigrationReport {
    /// The report of a store that was migrated from `previous_version` to `version`.
    pub fn new(previous_version: u32, version: u32) -> Self {
        Self { previous_version, version }
    }
}
