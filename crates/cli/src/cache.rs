//! `trainio cache`.

use std::fmt::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use indicatif::{DecimalBytes, HumanDuration};
use serde_json::json;
use trainio_cache::{Cache, Item, PruneOptions};
use trainio_checkpoint::parse_size;
use trainio_core::display::{counted, excerpt};
use trainio_core::{Error, Result};
use trainio_report::Outcome;
use trainio_store::Location;

/// Show or free the space that the cache takes
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,

    /// The cache [default: TRAINIO_CACHE, else the platform's cache folder]
    #[arg(long, global = true, value_name = "FOLDER")]
    cache_dir: Option<Location>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List what the cache holds, the longest unused first
    List,
    /// Delete all that is not in use, or a part of it
    Prune(PruneArgs),
}

#[derive(clap::Args)]
struct PruneArgs {
    /// Only these, by the name or path that `list` gives
    #[arg(value_name = "NAME")]
    names: Vec<String>,

    /// Only what has not been used for this long, such as 12h or 30d
    #[arg(long, value_name = "AGE")]
    older_than: Option<String>,

    /// Only as much as brings the cache down to this size, such as 50GB
    #[arg(long, value_name = "SIZE")]
    max_size: Option<String>,

    /// Report, but delete nothing
    #[arg(long)]
    dry_run: bool,
}

pub(crate) fn run(args: Args) -> Result<Outcome> {
    let cache = args.cache_dir.map_or_else(Cache::standard, |folder| Ok(Cache::at(folder)))?;
    match args.action {
        Action::List => list(&cache),
        Action::Prune(args) => prune(&cache, args),
    }
}

fn list(cache: &Cache) -> Result<Outcome> {
    let (items, folder) = (cache.list()?, cache.folder());
    let num_bytes: u64 = items.iter().map(|item| item.num_bytes).sum();
    let count = counted(items.len() as u64, "item");
    let text = format!("{folder} holds {count}, {}\n{}", DecimalBytes(num_bytes), table(&items));
    Outcome::new(&json!({ "folder": folder, "num_bytes": num_bytes, "items": items }), text)
}

fn prune(cache: &Cache, args: PruneArgs) -> Result<Outcome> {
    let pruned = cache.prune(&PruneOptions {
        names: args.names,
        older_than: args.older_than.as_deref().map(parse_age).transpose()?,
        max_bytes: args.max_size.as_deref().map(parse_size).transpose()?,
        dry_run: args.dry_run,
    })?;
    let mut text = format!(
        "{} {}, {}; {} left\n{}",
        if args.dry_run { "Would delete" } else { "Deleted" },
        counted(pruned.removed.len() as u64, "item"),
        DecimalBytes(pruned.num_bytes_freed),
        DecimalBytes(pruned.num_bytes_left),
        table(&pruned.removed),
    );
    if !pruned.spared.is_empty() {
        let _ = write!(text, "\nSpared\n{}", table(&pruned.spared));
    }
    Outcome::new(&pruned, text)
}

fn table(items: &[Item]) -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let mut text = String::new();
    for item in items {
        let age = HumanDuration(now.saturating_sub(Duration::from_secs(item.last_used)));
        let used = if item.in_use { "in use".to_owned() } else { format!("{age} ago") };
        let kind = format!("{:?}", item.kind).to_lowercase();
        let size = DecimalBytes(item.num_bytes).to_string();
        let _ = writeln!(text, "  {kind:<12} {size:>10}  {used:<15} {}", item.name);
        if let Some(reason) = &item.reason {
            let _ = writeln!(text, "    {reason}");
        }
    }
    text
}

fn parse_age(text: &str) -> Result<Duration> {
    let units = [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400), ('w', 604_800)];
    let age = units.into_iter().find_map(|(unit, seconds)| {
        let number: f64 = text.strip_suffix(unit)?.parse().ok()?;
        Duration::try_from_secs_f64(number * f64::from(seconds)).ok()
    });
    age.ok_or_else(|| {
        Error::usage(format!("`{}` is not an age", excerpt(text)))
            .with_hint("write it as 90m, 12h, 30d or 2w")
    })
}
