//! Swaps a request's id for one that is unique in a shared session, and swaps it back.

use bytes::Bytes;

use crate::message::{Kind, Message, ParseError, json::Raw, mcp};

/// What a client called its request, as the bytes it wrote.
pub struct Original {
    pub id: Bytes,
    progress_token: Option<Bytes>,
}

/// The request with `key` as its id and its progress token.
pub fn disguise(request: &Message, key: i64) -> Result<(Message, Original), ParseError> {
    let (id, token, key) = (request.raw_id(), request.progress_token(), key.to_string());
    // Copied, so that they do not keep a large request in memory.
    let copy = |raw: Raw| Bytes::copy_from_slice(raw.bytes());
    let original =
        Original { id: id.map(copy).unwrap_or_default(), progress_token: token.map(copy) };
    let mut edits: Vec<_> = id.into_iter().chain(token).map(|raw| (raw.span(), &key)).collect();
    Ok((request.edited(&mut edits)?, original))
}

/// The key of the request that a server's message names, if it names one.
pub fn owner(message: &Message) -> Option<Option<i64>> {
    let named = match message.kind() {
        Kind::Response => message.raw_id(),
        _ => {
            message.progress_token().or_else(|| message.cancels()).or_else(|| subscription(message))
        }
    };
    named.map(Raw::as_i64)
}

/// A server's message with the client's own id and token. `None` if the client cannot use it.
pub fn restore(message: &Message, original: &Original) -> Option<Message> {
    let ids = [message.raw_id(), message.cancels(), subscription(message)];
    let mut edits: Vec<_> =
        ids.into_iter().flatten().map(|raw| (raw.span(), &original.id)).collect();
    if let Some(token) = message.progress_token() {
        edits.push((token.span(), original.progress_token.as_ref()?));
    }
    message.edited(&mut edits).ok()
}

fn subscription(message: &Message) -> Option<Raw<'_>> {
    message.meta(mcp::meta::SUBSCRIPTION)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(json: String) -> Message {
        Message::parse(json.into()).unwrap()
    }

    proptest! {
        #![proptest_config(crate::property::seeded())]

        #[test]
        fn a_client_gets_back_the_bytes_it_wrote(
            id in r#"-?[1-9][0-9]{0,25}(\.[0-9]{1,3})?|"([a-zé ]|\\n|\\u0041){0,6}""#,
            token in r#"[1-9][0-9]{0,25}|"[a-z]{0,4}""#,
            key in 0..i64::MAX,
        ) {
            let request = |id: &str, token: &str| format!(
                r#"{{"params":{{"x":1.10,"_meta":{{"progressToken": {token}}}}},"jsonrpc":"2.0","method":"m","id":{id} }}"#
            );
            let reply = |id: &str| format!(
                r#"{{"jsonrpc":"2.0","result":{{"id":1.10,"_meta":{{"{}":{id}}}}},"id":{id}}}"#,
                mcp::meta::SUBSCRIPTION
            );
            let progress = |token: &str| format!(
                r#"{{"jsonrpc":"2.0","method":"{}","params":{{"progressToken":{token}}}}}"#,
                mcp::PROGRESS
            );
            let (sent, original) = disguise(&parse(request(&id, &token)), key).unwrap();
            let inner = key.to_string();
            prop_assert_eq!(sent.into_bytes(), request(&inner, &inner));
            for (from_server, expected) in [(reply(&inner), reply(&id)), (progress(&inner), progress(&token))] {
                let from_server = parse(from_server);
                prop_assert_eq!(owner(&from_server), Some(Some(key)));
                prop_assert_eq!(restore(&from_server, &original).unwrap().into_bytes(), expected);
            }
        }
    }
}
