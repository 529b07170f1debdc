//! The application's own values, which tools get by their type.

use std::any::{Any, TypeId, type_name};
use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;

use crate::record::{Actor, RunId, Start, StateType};

type Value = Arc<dyn Any + Send + Sync>;
type Maker = Arc<dyn Fn(&Start, &States) -> Value + Send + Sync>;

/// The application's values, by type.
#[derive(Clone, Default)]
pub(crate) struct States(Arc<HashMap<TypeId, Given>>);

#[derive(Clone)]
struct Given {
    source: Source,
    kind: &'static str,
}

#[derive(Clone)]
enum Source {
    /// All of a runner's runs share it.
    Runner(Value),
    /// The runner makes one for each run.
    Made(Maker),
    /// It is one run's own.
    Run(Value),
    /// It was given to one run in place of the one that the runner would have made.
    Override(Value),
}

impl States {
    /// Adds a value for all runs. It does not replace one that is made for each, whichever was given first.
    pub(crate) fn share<T: Send + Sync + 'static>(&mut self, value: T) {
        if !matches!(
            self.0.get(&TypeId::of::<T>()),
            Some(Given {
                source: Source::Made(_),
                ..
            })
        ) {
            self.insert::<T>(Source::Runner(Arc::new(value)));
        }
    }

    pub(crate) fn make_with<T: Send + Sync + 'static>(
        &mut self,
        make: impl Fn(&Start, &Self) -> T + Send + Sync + 'static,
    ) {
        self.insert::<T>(Source::Made(Arc::new(move |start, states| {
            Arc::new(make(start, states))
        })));
    }

    pub(crate) fn give_to_run<T: Send + Sync + 'static>(&mut self, value: T) {
        let source = match self.0.get(&TypeId::of::<T>()).map(|given| &given.source) {
            Some(Source::Made(_) | Source::Override(_)) => Source::Override(Arc::new(value)),
            _ => Source::Run(Arc::new(value)),
        };
        self.insert::<T>(source);
    }

    fn insert<T: 'static>(&mut self, source: Source) {
        Arc::make_mut(&mut self.0).insert(
            TypeId::of::<T>(),
            Given {
                source,
                kind: type_name::<T>(),
            },
        );
    }

    /// The same, with each value that is made for a run now made. A maker sees only the values that were given.
    pub(super) fn for_run(&self, start: &Start) -> Self {
        let mut states = self.clone();
        for (id, given) in self.0.iter() {
            if let Source::Made(make) = &given.source {
                let made = Given {
                    source: Source::Run(make(start, self)),
                    kind: given.kind,
                };
                Arc::make_mut(&mut states.0).insert(*id, made);
            }
        }
        states
    }

    pub(crate) fn get<T: Send + Sync + 'static>(&self) -> Option<State<T>> {
        match &self.0.get(&TypeId::of::<T>())?.source {
            Source::Runner(value) | Source::Run(value) | Source::Override(value) => {
                value.clone().downcast().ok().map(State)
            }
            Source::Made(_) => None,
        }
    }

    pub(super) fn has(&self, id: TypeId) -> bool {
        self.0.contains_key(&id)
    }

    /// The names of the types, in order.
    pub(super) fn kinds(&self) -> Vec<&'static str> {
        let mut kinds: Vec<_> = self.0.values().map(|given| given.kind).collect();
        kinds.sort_unstable();
        kinds
    }

    /// The types that are a run's own, in order. Their modules are left out, so that a type can move between deploys.
    pub(crate) fn own_types(&self) -> Vec<StateType> {
        let own = self
            .0
            .values()
            .filter(|given| !matches!(given.source, Source::Runner(_)));
        let describe = |given: &Given| StateType {
            name: without_modules(given.kind),
            overrides: matches!(given.source, Source::Override(_)),
        };
        let mut types: Vec<_> = own.map(describe).collect();
        types.sort_unstable();
        types
    }
}

/// `Arc<Db>` for `alloc::sync::Arc<shop::Db>`.
fn without_modules(kind: &str) -> String {
    let paths = kind.split_inclusive(|c: char| !c.is_alphanumeric() && !"_:{}".contains(c));
    paths
        .map(|path| path.rsplit("::").next().unwrap_or(path))
        .collect()
}

/// A value of the application's, given to the runner or to one run with `.state(value)`.
///
/// ```
/// use toolgate::prelude::*;
///
/// struct Shop { name: String }
///
/// /// The shop's name.
/// #[function_tool(side_effects = [])]
/// fn shop_name(#[inject] shop: State<Shop>) -> String {
///     shop.name.clone()
/// }
///
/// assert_eq!(shop_name(State::new(Shop { name: "Bits".into() })), "Bits");
/// ```
#[derive(Debug)]
pub struct State<T>(Arc<T>);

impl<T> State<T> {
    /// Wraps a value, for calling a tool directly in a test.
    pub fn new(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T> Clone for State<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for State<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// What a run's instructions and state can be computed from.
pub struct RunContext<'a> {
    pub(crate) start: &'a Start,
    pub(crate) states: &'a States,
}

impl RunContext<'_> {
    /// The run.
    pub fn run_id(&self) -> RunId {
        self.start.run
    }

    /// Whom the run acts for.
    pub fn actor(&self) -> Option<&Actor> {
        self.start.actor.as_deref()
    }

    /// Its tenant.
    pub fn tenant(&self) -> Option<&str> {
        self.start.tenant.as_deref()
    }

    /// Its session.
    pub fn session(&self) -> Option<&str> {
        self.start.session.as_deref()
    }

    /// A value that was given to the runner or the run.
    pub fn state<T: Send + Sync + 'static>(&self) -> Option<State<T>> {
        self.states.get()
    }
}
