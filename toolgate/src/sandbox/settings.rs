//! A runner's folders and commands, with the changes that were made to them at run time.

use std::any::TypeId;
use std::collections::HashMap;

use super::place::Place;
use super::tenants::TenantFolders;
use super::{CommandConfig, DirConfig, TrustedCommand, TrustedDir};
use crate::gate::OwnPaths;
use crate::{ConfigError, short_type_name};

/// The settings that differ from what the attributes say, and what has been handed out under them.
#[derive(Default)]
pub(crate) struct Declared {
    dirs: HashMap<TypeId, DirConfig>,
    commands: HashMap<TypeId, CommandConfig>,
    pub(super) tenants: TenantFolders,
}

impl Declared {
    pub(crate) fn dir<D: TrustedDir>(&self) -> DirConfig {
        let changed = self.dirs.get(&TypeId::of::<D>());
        changed.cloned().unwrap_or_else(D::config)
    }

    pub(crate) fn command<C: TrustedCommand>(&self) -> CommandConfig {
        let changed = self.commands.get(&TypeId::of::<C>());
        changed.cloned().unwrap_or_else(C::config)
    }

    pub(crate) fn set_dir<D: TrustedDir>(&mut self, config: DirConfig) {
        self.dirs.insert(TypeId::of::<D>(), config);
    }

    pub(crate) fn set_command<C: TrustedCommand>(&mut self, config: CommandConfig) {
        self.commands.insert(TypeId::of::<C>(), config);
    }
}

pub(crate) struct Settings {
    pub(crate) declared: Declared,
    pub(crate) own: OwnPaths,
}

impl Settings {
    /// Fails before a run starts if `D` could not be handed to a tool.
    pub(crate) fn check_dir<D: TrustedDir>(&self) -> Result<(), ConfigError> {
        let config = self.declared.dir::<D>();
        let root = config.root(&self.own).map_err(about_dir::<D>)?;
        if config.is_per_tenant {
            let added = self.declared.tenants.add_root(root, &self.own);
            added.map_err(about_dir::<D>)?;
        }
        Ok(())
    }

    /// The same for a command.
    pub(crate) fn check_command<C: TrustedCommand>(&self) -> Result<(), ConfigError> {
        self.check_dir::<C::Dir>()?;
        let name = short_type_name::<C>();
        self.declared
            .command::<C>()
            .check(&C::config(), &self.own)
            .and_then(|read| self.declared.tenants.add_program(read, &self.own))
            .map_err(|problem| ConfigError::new(format!("command `{name}`: {problem}")))
    }

    /// The folder that `D` stands for in a run of this tenant.
    pub(super) fn folder<D: TrustedDir>(&self, tenant: Option<&str>) -> Result<Place, ConfigError> {
        let folder = self.declared.dir::<D>().folder(tenant, &self.own);
        folder.map_err(about_dir::<D>)
    }
}

fn about_dir<D>(problem: String) -> ConfigError {
    ConfigError::new(format!("folder `{}`: {problem}", short_type_name::<D>()))
}
