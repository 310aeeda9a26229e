//! `migrate`.

use anyhow::Result;
use expiry::MigrationReport;

use crate::CommandStatus;
use crate::args::GlobalOptions;
use crate::output::Output;
use crate::store::{Access, build_url};

pub async fn run_migrate(global: &GlobalOptions, output: &mut Output) -> Result<CommandStatus> {
    let MigrationReport { previous_version, version, .. } =
        expiry::migrate(&build_url(global, Access::Create)?).await?;
    if output.is_json {
        output.write_json([serde_json::json!({ "previous_version": previous_version, "version": version })])?;
    } else if previous_version == 0 {
        output.write(format!("created the schema at version {version}\n"))?;
    } else if previous_version < version {
        output.write(format!("migrated from version {previous_version} to {version}\n"))?;
    } else {
        output.write(format!("already at version {version}\n"))?;
    }
    Ok(CommandStatus::Done)
}
