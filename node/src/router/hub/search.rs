//! Ranks tools by how well they match some words.

use super::describe;
use crate::{
    message::json::Raw,
    service::{Listing, Tool},
    text,
};

const MAX_TERMS: usize = 16;
/// How much of a field is searched, in characters.
const MAX_FIELD: usize = 2000;
/// A shorter word must match exactly, or `to` would find every `token`.
const MIN_STEM: usize = 3;

/// The tools that match any word of `query`, best first. With no words, all of them.
pub fn rank<'a>(directory: &'a [Listing], query: &str) -> Vec<(&'a Listing, &'a Tool)> {
    let tools = directory.iter().flat_map(|listing| {
        let showable = listing.offer.tools.iter().filter(|tool| describe::is_showable(tool));
        showable.map(move |tool| (listing, tool))
    });
    let mut terms = words(query);
    terms.truncate(MAX_TERMS);
    if terms.is_empty() {
        return tools.collect();
    }
    let weighed: Vec<_> = tools.map(|found| (found, weigh(found.0, found.1, &terms))).collect();
    // A word that few tools have says more than one that most have.
    let rarity: Vec<_> = (0..terms.len())
        .map(|term| {
            let having = weighed.iter().filter(|(_, weights)| weights[term] > 0.0).count();
            (1.0 + weighed.len() as f64 / (1 + having) as f64).ln()
        })
        .collect();
    let mut scored: Vec<_> = weighed
        .into_iter()
        .map(|(found, weights)| {
            let score: f64 = weights.iter().zip(&rarity).map(|(weight, rare)| weight * rare).sum();
            let named = found.1.name.eq_ignore_ascii_case(query.trim());
            (found, if named { f64::INFINITY } else { score })
        })
        .filter(|(_, score)| *score > 0.0)
        .collect();
    scored.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    scored.into_iter().map(|(found, _)| found).collect()
}

/// For each term, the weight of the best place where the tool has it.
fn weigh(listing: &Listing, tool: &Tool, terms: &[String]) -> Vec<f64> {
    let field = |key| Raw::new(&tool.json).get(key).and_then(Raw::as_str).unwrap_or_default();
    let fields = [
        (3.0, words(&tool.name)),
        (2.0, words(&listing.target.to_string())),
        (2.0, words(&field("title"))),
        (1.0, words(&field("description"))),
    ];
    let best = |term: &String| {
        let each = fields.iter().flat_map(|(weight, words)| {
            words.iter().map(move |word| weight * likeness(term, word))
        });
        each.fold(0.0, f64::max)
    };
    terms.iter().map(best).collect()
}

/// A word counts for a little less if it only begins with the term, or is the term's stem.
fn likeness(term: &str, word: &str) -> f64 {
    let begins = term.len() >= MIN_STEM && word.starts_with(term);
    let ending = term.strip_prefix(word).filter(|_| word.len() >= MIN_STEM);
    match ending {
        _ if term == word => 1.0,
        Some("s" | "es" | "d" | "ed" | "ing") => 0.7,
        _ if begins => 0.7,
        // Scripts that put no spaces between words.
        _ if !term.is_ascii() && word.contains(term) => 0.7,
        _ => 0.0,
    }
}

/// The words in `text`, in lower case. `GitHub` is there whole and in its two parts.
fn words(text: &str) -> Vec<String> {
    let text = text::plain(text, MAX_FIELD);
    let mut words = Vec::new();
    for word in text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()) {
        let letters: Vec<char> = word.chars().collect();
        let parts = letters.chunk_by(|a, b| !(a.is_lowercase() && b.is_uppercase()));
        let parts = parts.filter(|part| part.len() < letters.len());
        words.extend(parts.map(|part| String::from_iter(part).to_lowercase()));
        words.push(word.to_lowercase());
    }
    words
}
