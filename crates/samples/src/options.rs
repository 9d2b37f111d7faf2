//! The options that decide how rows become samples.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use trainio_chat::{ChatOptions, read_template};
use trainio_core::{Result, Task};
use trainio_store::Location;

use crate::{Shape, parse_tools};

/// How rows become samples.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
#[command(next_help_heading = "Chats")]
pub struct SampleOptions {
    /// What the data is for. preference: pairs for DPO and reward models. feedback: labelled replies
    /// for KTO. prompts: prompts for RL, with their other columns
    #[arg(long, default_value_t, help_heading = None::<&str>)]
    pub task: Task,

    /// Read every row in this layout [default: found from each row's columns]
    #[arg(long, help_heading = "Rows")]
    pub shape: Option<Shape>,

    /// Use this chat template instead of the tokenizer's: a Jinja file, a model's folder or a Hub name
    #[arg(long, value_name = "SOURCE")]
    pub chat_template: Option<String>,

    /// How chats are rendered and masked.
    #[command(flatten)]
    #[serde(flatten)]
    pub chat: ChatOptions,

    /// A JSON file with a list of tools, for chats that define no tools of their own
    #[arg(long, value_name = "FILE", value_parser = |path: &str| Result::<_>::Ok(Value::from(path)))]
    pub tools: Option<Value>,

    /// Join columns into plain text instead of a chat, as in 'Q: {title}\nA: {body}'
    #[arg(long, value_name = "TEMPLATE", allow_hyphen_values = true, help_heading = "Rows")]
    pub prompt_template: Option<String>,

    /// The column of --prompt-template where training starts [default: output, or else the last]
    #[arg(long, value_name = "COLUMN", help_heading = "Rows")]
    pub label_key: Option<String>,

    /// Make a chat from these columns, as in user=problem,assistant=solution. The other parts are
    /// messages, system, context, reasoning, chosen, rejected and label
    #[arg(long, value_name = "PART=COLUMN", help_heading = "Rows")]
    #[arg(value_delimiter = ',', value_parser = part_and_column)]
    #[serde(serialize_with = "as_map", deserialize_with = "from_map")]
    pub columns: Vec<(String, String)>,

    /// Leave out these columns and message keys, even if they would change what is trained
    #[arg(long, value_name = "NAME", num_args = 1.., help_heading = "Rows")]
    pub ignore_columns: Vec<String>,

    /// Keep rows that have the same value in this column on one side of the validation split
    /// [default: the text of the first prompt]
    #[arg(long, value_name = "COLUMN", help_heading = "Packing")]
    pub valid_key: Option<String>,
}

impl SampleOptions {
    /// Returns these options with the paths of the chat template and the tools replaced by their
    /// contents, as an encoder expects.
    pub fn with_files_read(&self) -> Result<Self> {
        let read_tools = |tools: &Value| match tools {
            Value::String(path) => {
                parse_tools(&Location::parse(path)?.read_text()?.into()).map_err(|it| it.at(path))
            }
            list => parse_tools(list),
        };
        Ok(Self {
            chat_template: self.chat_template.as_deref().map(read_template).transpose()?,
            tools: self.tools.as_ref().map(read_tools).transpose()?.map(Value::from),
            ..self.clone()
        })
    }
}

fn part_and_column(text: &str) -> Result<(String, String), &'static str> {
    let (part, column) = text.split_once('=').ok_or("write it as in `user=problem`")?;
    Ok((part.trim().to_owned(), column.trim().to_owned()))
}

fn as_map<S: Serializer>(pairs: &[(String, String)], to: S) -> Result<S::Ok, S::Error> {
    BTreeMap::from_iter(pairs.iter().cloned()).serialize(to)
}

fn from_map<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<(String, String)>, D::Error> {
    BTreeMap::deserialize(from).map(Vec::from_iter)
}
