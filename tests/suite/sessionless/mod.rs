//! The revision that has no sessions.

mod headers;
mod processes;
mod requests;

use slotmesh_tests::{Route, Sessionless, Site};

/// Serves the fixture in both eras, with more flags, and returns a client of the newer one.
async fn serve(route: Route, flags: &[&str], settings: &str) -> (Site, Sessionless) {
    let site = route.serve(&[&["--era", "both"], flags].concat(), settings).await;
    let client = site.front().http.sessionless(site.target);
    (site, client)
}
