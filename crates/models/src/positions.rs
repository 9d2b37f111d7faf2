//! How a model tells positions apart: learned embeddings, or rotary embeddings (RoPE) and their
//! scalings.

use serde::{Deserialize, Serialize};
use serde_json::json;
use trainio_core::{Error, Result};

use crate::settings::{
    Object, as_numbers, flag, given, layer_flags, no_counterpart, object, require, setting,
};

/// The values that megatron-core's own Llama 3 scaling has built in.
const LLAMA3: (f64, f64, u64) = (1.0, 4.0, 8192);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Scheme {
    LearnedAbsolute,
    /// Megatron gives two kinds of RoPE names of their own. Here other fields tell them apart.
    #[serde(alias = "yarn", alias = "mrope")]
    Rope,
    None,
}

/// RoPE scaling. The first two kinds are serialised in the form of transformers' `rope_scaling`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "rope_type", rename_all = "snake_case")]
pub(crate) enum RopeScaling {
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_max_position_embeddings: u64,
    },
    Yarn(Yarn),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Yarn {
    pub factor: f64,
    pub original_max_position_embeddings: u64,
    pub beta_fast: f64,
    pub beta_slow: f64,
    /// Whether the range of channels that are blended is rounded to whole numbers.
    pub truncate: bool,
    /// Sines and cosines are multiplied by the [gain](Self::gain) of `mscale`, and divided by that
    /// of `mscale_all_dim`. Latent attention also multiplies its scores by the latter's square.
    pub mscale: f64,
    pub mscale_all_dim: f64,
}

impl Yarn {
    pub(crate) fn gain(&self, mscale: f64) -> f64 {
        1.0 + 0.1 * mscale * self.factor.max(1.0).ln()
    }

    /// The factor on sines and cosines, which transformers calls `attention_factor`.
    pub(crate) fn attention_factor(&self) -> f64 {
        self.gain(self.mscale) / self.gain(self.mscale_all_dim)
    }

    /// Reads Megatron's fields. Their names start with `prefix`, which is `yarn_` except in latent
    /// attention.
    pub(crate) fn read(config: &Object, prefix: &str) -> Result<Option<Self>> {
        let number = |key: &str| setting::<f64>(config, &format!("{prefix}{key}"));
        let Some(factor) = number("rotary_scaling_factor")? else { return Ok(None) };
        let length = setting(config, &format!("{prefix}original_max_position_embeddings"))?;
        let (mscale, mscale_all_dim) =
            number("mscale")?.zip(number("mscale_all_dim")?).unwrap_or((1.0, 0.0));
        Ok(Some(Self {
            factor,
            original_max_position_embeddings: length.unwrap_or(4096),
            beta_fast: number("beta_fast")?.unwrap_or(32.0),
            beta_slow: number("beta_slow")?.unwrap_or(1.0),
            // Megatron tests this field for truth, so null turns the rounding off.
            truncate: (config.get(&format!("{prefix}correction_range_round_to_int")))
                .is_none_or(|it| it == true),
            mscale,
            mscale_all_dim,
        }))
    }

    pub(crate) fn write(&self, prefix: &str) -> impl Iterator<Item = (String, serde_json::Value)> {
        let fields = json!({
            "rotary_scaling_factor": self.factor,
            "original_max_position_embeddings": self.original_max_position_embeddings,
            "beta_fast": self.beta_fast,
            "beta_slow": self.beta_slow,
            "mscale": self.mscale,
            "mscale_all_dim": self.mscale_all_dim,
        });
        object(fields).into_iter().map(move |(key, value)| (format!("{prefix}{key}"), value))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Positions {
    pub position_embedding_type: Scheme,
    pub rotary_base: f64,
    /// The base in layers with a sliding window, if they have their own. It is never scaled.
    pub local_rotary_base: Option<f64>,
    /// The share of each head's channels that is rotated.
    pub rotary_percent: f64,
    pub rope_scaling: Option<RopeScaling>,
    /// How many pairs of channels follow an image's time, height and width.
    pub mrope_section: Option<[u64; 3]>,
    /// Which layers use RoPE. `None` means all of them.
    pub rope_layers: Option<Vec<bool>>,
}

impl Default for Positions {
    fn default() -> Self {
        Self {
            position_embedding_type: Scheme::LearnedAbsolute,
            rotary_base: 10_000.0,
            local_rotary_base: None,
            rotary_percent: 1.0,
            rope_scaling: None,
            mrope_section: None,
            rope_layers: None,
        }
    }
}

impl Positions {
    pub(crate) fn is_rope(&self) -> bool {
        self.position_embedding_type == Scheme::Rope
    }

    pub(crate) fn yarn(&self) -> Option<Yarn> {
        if let Some(RopeScaling::Yarn(yarn)) = self.rope_scaling { Some(yarn) } else { None }
    }

    pub(crate) fn normalize(&mut self) -> Result<()> {
        if !self.is_rope() {
            *self =
                Self { position_embedding_type: self.position_embedding_type, ..Self::default() };
        }
        self.rope_layers.take_if(|it| !it.contains(&false));
        self.rope_scaling.take_if(|it| {
            matches!(it, RopeScaling::Linear { factor } | RopeScaling::Yarn(Yarn { factor, .. })
                if *factor == 1.0)
        });
        if !(0.0..=1.0).contains(&self.rotary_percent) {
            let message =
                format!("RoPE rotates {} times each head's channels", self.rotary_percent);
            return Err(Error::bad_input(message));
        }
        Ok(())
    }

    /// Reads the scaling and the layers from Megatron's config.
    pub(crate) fn read(&mut self, config: &Object, num_layers: u64) -> Result<()> {
        if !self.is_rope() {
            return Ok(());
        }
        self.rotary_percent = setting(config, "rotary_percent")?.unwrap_or(1.0);
        let skipped = layer_flags(config, "no_rope_freq", num_layers, |at, n| (at + 1) % n == 0)?;
        self.rope_layers = skipped.map(|all| all.iter().map(|it| !it).collect());
        let yarn = Yarn::read(config, "yarn_")?;
        match given(config, "position_embedding_type").and_then(|it| it.as_str()) {
            Some("yarn") => {
                let lacking = "`position_embedding_type` is `yarn`, and there is no \
                               `yarn_rotary_scaling_factor`";
                let yarn = yarn.ok_or_else(|| Error::unsupported(lacking))?;
                // Megatron's YaRN rotates whole heads, whatever `rotary_percent` says.
                (self.rope_scaling, self.rotary_percent) = (Some(RopeScaling::Yarn(yarn)), 1.0);
                return Ok(());
            }
            Some("mrope") => {
                require(config, "seq_len_interpolation_factor", &json!(1))?;
                let lacking =
                    "`position_embedding_type` is `mrope`, and there is no `mrope_section`";
                let section = setting(config, "mrope_section")?;
                self.mrope_section = Some(section.ok_or_else(|| Error::bad_input(lacking))?);
            }
            _ => self.rope_scaling = read_scaling(config)?,
        }
        // Attention applies YaRN's gain even if the angles are not YaRN's.
        match yarn.filter(|it| it.attention_factor() != 1.0) {
            Some(_) => Err(no_counterpart("yarn_rotary_scaling_factor", "set without YaRN")),
            None => Ok(()),
        }
    }

    /// Writes the fields that Megatron and Bridge have and NeMo lacks. Latent attention writes YaRN
    /// under other names, and passes `with_yarn` as false.
    pub(crate) fn write_newer_fields(&self, config: &mut Object, with_yarn: bool) -> Result<()> {
        match self.rope_scaling {
            Some(RopeScaling::Llama3 { factor, .. }) => {
                config.extend(object(json!({"rope_scaling": true, "rope_scaling_factor": factor})));
            }
            Some(RopeScaling::Yarn(_)) if self.rotary_percent < 1.0 => {
                return Err(Error::unsupported(format!(
                    "the model has `yarn` scaling with a `partial_rotary_factor` of {}, and \
                     Megatron's YaRN rotates whole heads",
                    self.rotary_percent
                ))
                .with_hint("import it without the scaling, and add that again after the export"));
            }
            Some(RopeScaling::Yarn(yarn)) if with_yarn => {
                config.insert("position_embedding_type".into(), "yarn".into());
                config.extend(yarn.write("yarn_"));
                config.insert("yarn_correction_range_round_to_int".into(), yarn.truncate.into());
            }
            _ => {}
        }
        if let Some(section) = &self.mrope_section {
            if let Some(scaling) = self.rope_scaling {
                return Err(Error::unsupported(format!(
                    "the model has `{}` scaling, and Megatron cannot scale the RoPE of a model \
                     that takes images",
                    json!(scaling)["rope_type"].as_str().unwrap_or_default()
                ))
                .with_hint("import it without the scaling, and add that again after the export"));
            }
            config.extend(object(
                json!({"position_embedding_type": "mrope", "mrope_section": section}),
            ));
        }
        if self.rotary_percent < 1.0 {
            config.insert("rotary_percent".into(), self.rotary_percent.into());
        }
        if let Some(layers) = &self.rope_layers {
            config.insert("no_rope_freq".into(), as_numbers(layers.iter().map(|it| !it)));
        }
        Ok(())
    }
}

fn read_scaling(config: &Object) -> Result<Option<RopeScaling>> {
    let number = |key, default| Ok::<_, Error>(setting(config, key)?.unwrap_or(default));
    // NeMo stores Llama 3 scaling in a separate config class, with `scale_factor` and the other
    // three values as fields.
    let factor = match flag(config, "rope_scaling")? {
        true => Some(number("rope_scaling_factor", 8.0)?),
        false => setting(config, "scale_factor")?,
    };
    match (factor, setting::<f64>(config, "seq_len_interpolation_factor")?.filter(|it| *it != 1.0))
    {
        (None, linear) => Ok(linear.map(|factor| RopeScaling::Linear { factor })),
        (Some(factor), None) => Ok(Some(RopeScaling::Llama3 {
            factor,
            low_freq_factor: number("low_freq_factor", LLAMA3.0)?,
            high_freq_factor: number("high_freq_factor", LLAMA3.1)?,
            original_max_position_embeddings: setting(config, "old_context_len")?
                .unwrap_or(LLAMA3.2),
        })),
        (Some(_), Some(_)) => {
            Err(no_counterpart("seq_len_interpolation_factor", "set beside `rope_scaling`"))
        }
    }
}
