//! `client-config`: what each MCP client needs in order to reach this node.

use std::{env, path::Path};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::{Value, json};
use slotmesh_proto::v1;

use super::{
    client::{self, Client},
    output::{self, Format, hint, out},
    paths::absolute,
};
use crate::name::Target;

#[derive(clap::Args)]
pub struct ClientConfig {
    /// SERVICE or PARTNER/SERVICE [default: the node's own server, which finds and calls any tool]
    target: Option<Target>,
    /// Print only this client's snippet, with nothing around it
    #[arg(long = "for", value_name = "CLIENT")]
    app: Option<App>,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum App {
    ClaudeCode,
    ClaudeDesktop,
    Vscode,
    Cursor,
    Codex,
}

/// The ways to one target.
struct Endpoint {
    /// What the client will call the server.
    name: String,
    url: String,
    program: String,
    /// The arguments that run `connect`.
    arguments: Vec<String>,
}

impl ClientConfig {
    pub async fn run(self, node: &mut Client, home: &Path) -> Result<()> {
        let target = self.target.map(|target| target.to_string());
        if let Some(target) = &target {
            let known = client::services(node).await?.iter().any(|known| known.name == *target);
            ensure!(known, "there is no service `{target}`: `slotmesh list` shows them");
        }
        let base = client::status(node).await?.http_url;
        let path = target.as_ref().map(|target| format!("/{target}")).unwrap_or_default();
        let connect = ["--home".into(), absolute(home)?, "connect".into()];
        let endpoint = Endpoint {
            // Clients build tool names from it, and those take neither character.
            name: target.as_deref().unwrap_or("slotmesh").replace(['/', '.'], "-"),
            url: format!("{}/mcp{path}", base.trim_end_matches('/')),
            program: absolute(env::current_exe().context("this program's path is not known")?)?,
            arguments: connect.into_iter().chain(target).collect(),
        };

        let mut listing = Vec::new();
        for app in self.app.as_ref().map_or(App::value_variants(), std::slice::from_ref) {
            let (name, place) = app.name_and_place();
            let request = v1::IssueTokenRequest { name: name.into(), ..Default::default() };
            let snippet = app.snippet(&endpoint, &node.issue_token(request).await?.get_ref().token);
            if self.format.json {
                listing.push(json!({ "client": name, "place": place, "snippet": snippet }));
            } else if self.app.is_some() {
                hint!("{place}");
                out!("{snippet}");
            } else {
                out!("# {place}\n{snippet}\n");
            }
        }
        if self.format.json {
            output::json(&listing.into());
        }
        Ok(())
    }
}

impl App {
    /// The name of its token, and where its snippet goes.
    fn name_and_place(self) -> (&'static str, &'static str) {
        match self {
            Self::ClaudeCode => ("claude-code", "Claude Code: run this"),
            Self::ClaudeDesktop => ("claude-desktop", "Claude Desktop: claude_desktop_config.json"),
            Self::Vscode => ("vscode", "VS Code: the mcp.json of \"MCP: Open User Configuration\""),
            Self::Cursor => ("cursor", "Cursor: ~/.cursor/mcp.json"),
            Self::Codex => ("codex", "Codex: ~/.codex/config.toml"),
        }
    }

    fn snippet(self, Endpoint { name, url, program, arguments }: &Endpoint, token: &str) -> String {
        let bearer = format!("Bearer {token}");
        let headers = json!({ "Authorization": bearer });
        let file = |list: &str, server: Value| format!("{:#}", json!({ list: { name: server } }));
        match self {
            Self::ClaudeCode => {
                let quoted = |word: &str| format!("'{}'", word.replace('\'', r"'\''"));
                let (url, header) = (quoted(url), quoted(&format!("Authorization: {bearer}")));
                format!(
                    "claude mcp add --scope user --transport http {name} {url} --header {header}"
                )
            }
            // Its file takes commands only.
            Self::ClaudeDesktop => {
                let client = ["--client".into(), self.name_and_place().0.into()];
                let arguments = [&arguments[..], &client].concat();
                file("mcpServers", json!({ "command": program, "args": arguments }))
            }
            Self::Vscode => {
                file("servers", json!({ "type": "http", "url": url, "headers": headers }))
            }
            Self::Cursor => file("mcpServers", json!({ "url": url, "headers": headers })),
            Self::Codex => {
                let (url, bearer) = (toml::Value::from(&**url), toml::Value::from(bearer));
                format!(
                    "[mcp_servers.{name}]\nurl = {url}\nhttp_headers = {{ Authorization = {bearer} }}"
                )
            }
        }
    }
}
