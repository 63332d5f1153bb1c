//! Drives a real Chromium through WebDriver.
//!
//! The tests need only a few WebDriver calls, so they are written out here. A client library would need an async
//! runtime and more code.

use std::process::Stdio;
use std::sync::LazyLock;

use base64::Engine;
use serde_json::{Value, json};

use super::RestClient;
use super::machine::{command, free_port, new_folder, run, servers, wait_for};

/// JavaScript for the element in which to look for text and controls: the open dialog, or else the whole page.
const FOREGROUND_JS: &str = "(document.querySelector('dialog[open]') ?? document.body)";

/// All tests share one chromedriver, which starts on first use.
static CHROMEDRIVER_URL: LazyLock<String> = LazyLock::new(|| {
    run(servers().args(["install", "chromium:chromium", "chromedriver:chromium-driver"]));
    let port = free_port();
    let mut driver = command("chromedriver");
    driver.arg(format!("--port={port}")).stdout(Stdio::null()).stderr(Stdio::null());
    std::mem::forget(driver.spawn().unwrap());
    let url = format!("http://127.0.0.1:{port}");
    wait_for("chromedriver", || RestClient(url.clone()).try_call("GET", "/status", &Value::Null).is_some());
    url
});

/// One headless browser session. It can reach only 127.0.0.1. Dropping it closes the browser.
pub struct Browser(RestClient);

impl Browser {
    /// WebDriver's codes for keys, for [`Browser::press`].
    pub const TAB: &str = "\u{e004}";
    pub const ENTER: &str = "\u{e007}";
    pub const ESCAPE: &str = "\u{e00c}";

    pub fn open(url: &str) -> Browser {
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update \
            --disable-sync --disable-dev-shm-usage --no-proxy-server";
        let mut flags = Vec::from_iter(flags.split(' ').map(str::to_owned));
        flags.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into());
        flags.push(format!("--user-data-dir={}", new_folder("chromium").display()));
        // SAFETY: `geteuid` takes no arguments and accesses no memory of this process.
        let is_root = unsafe { libc::geteuid() } == 0;
        if is_root {
            // Chromium refuses to run as root with its sandbox on.
            flags.push("--no-sandbox".into());
        }
        let capabilities =
            json!({ "goog:chromeOptions": { "args": flags }, "goog:loggingPrefs": { "browser": "ALL" } });
        let (status, session) = RestClient(CHROMEDRIVER_URL.clone()).call(
            "POST",
            "/session",
            &json!({ "capabilities": { "alwaysMatch": capabilities } }),
        );
        assert_eq!(status, 200, "{session}");
        let session_id = session["value"]["sessionId"].as_str().unwrap();
        let browser = Browser(RestClient(format!("{}/session/{session_id}", *CHROMEDRIVER_URL)));
        browser.emulate(1200, "light");
        browser.go(url);
        browser
    }

    /// Sends a WebDriver command that must succeed, and returns its value.
    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let (status, mut reply) = self.0.call("POST", path, &body);
        assert_eq!(status, 200, "{path}: {}", reply["value"]["message"]);
        reply["value"].take()
    }

    /// Sends a command of the Chrome DevTools Protocol.
    fn devtools(&self, command: &str, params: Value) -> Value {
        self.post("/goog/cdp/execute", json!({ "cmd": command, "params": params }))
    }

    pub fn go(&self, url: &str) {
        self.post("/url", json!({ "url": url }));
    }

    /// Sets the width of the window in pixels, and the colour scheme, which is `light` or `dark`.
    pub fn emulate(&self, width: u32, scheme: &str) {
        self.devtools(
            "Emulation.setDeviceMetricsOverride",
            json!({ "width": width, "height": 760, "deviceScaleFactor": 1, "mobile": false }),
        );
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
        );
    }

    /// Evaluates a JavaScript expression in the page.
    #[track_caller]
    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// The visible text of the open dialog, or else of the whole page.
    pub fn text(&self) -> String {
        self.evaluate(&format!("{FOREGROUND_JS}.innerText")).as_str().unwrap().to_owned()
    }

    /// Waits until the visible text contains all of `words`.
    #[track_caller]
    pub fn wait_for_text(&self, words: &[&str]) {
        wait_for(&format!("the page to show {words:?}"), || {
            let text = self.text();
            words.iter().all(|word| text.contains(word))
        });
    }

    /// Waits until the visible text does not contain `word`.
    #[track_caller]
    pub fn wait_until_text_is_gone(&self, word: &str) {
        wait_for(&format!("{word:?} to leave the page"), || !self.text().contains(word));
    }

    /// The WebDriver path of the first button or link with this text, or of the first field with this name.
    fn find_control(&self, label: &str) -> Option<String> {
        let all = format!("[...{FOREGROUND_JS}.querySelectorAll('a, button:enabled, input, textarea')]");
        let found = self.evaluate(&format!(
            "{all}.find(control => (control.name || control.innerText) == {})",
            json!(label)
        ));
        Some(format!("/element/{}", found.as_object()?.values().next()?.as_str()?))
    }

    /// Sends an element command, such as `click`, and retries until the control exists and accepts it.
    #[track_caller]
    fn act_on(&self, label: &str, verb: &str, body: Value) {
        wait_for(&format!("the control {label:?}"), || {
            self.find_control(label)
                .is_some_and(|path| self.0.call("POST", &format!("{path}/{verb}"), &body).0 == 200)
        });
    }

    #[track_caller]
    pub fn click(&self, label: &str) {
        self.act_on(label, "click", json!({}));
    }

    /// Replaces the text of the field that has this name.
    #[track_caller]
    pub fn fill(&self, name: &str, text: &str) {
        self.act_on(name, "clear", json!({}));
        self.act_on(name, "value", json!({ "text": text }));
    }

    pub fn press(&self, key: &str) {
        let actions = ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key }));
        self.post("/actions", json!({ "actions": [{ "type": "key", "id": "keys", "actions": actions }] }));
    }

    /// The text of the element that has the focus.
    pub fn focused_text(&self) -> Value {
        self.evaluate("document.activeElement.innerText")
    }

    /// Presses Tab until the element with this text has the focus.
    #[track_caller]
    pub fn tab_to(&self, label: &str) {
        wait_for(&format!("the focus to reach {label:?}"), || {
            self.press(Browser::TAB);
            self.focused_text() == label
        });
    }

    /// Saves a narrow dark screenshot and a wide light one in `target/screenshots`. Asserts that each has its
    /// scheme's background and does not scroll horizontally.
    #[track_caller]
    pub fn take_screenshots(&self, name: &str) {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/target/screenshots");
        std::fs::create_dir_all(folder).unwrap();
        for (width, scheme, background) in
            [(360, "dark", "rgb(15, 21, 25)"), (1200, "light", "rgb(244, 246, 248)")]
        {
            self.emulate(width, scheme);
            let image = self.devtools("Page.captureScreenshot", json!({}));
            let image =
                base64::engine::general_purpose::STANDARD.decode(image["data"].as_str().unwrap()).unwrap();
            std::fs::write(format!("{folder}/{name}-{scheme}.png"), image).unwrap();
            assert_eq!(self.evaluate("getComputedStyle(document.body).backgroundColor"), background);
            assert_eq!(
                self.evaluate("document.documentElement.scrollWidth <= innerWidth"),
                true,
                "{name} at {width}"
            );
        }
    }

    /// Asserts that no script has failed or shown a missing value, that nothing has violated the Content Security Policy, and that every
    /// resource came from the page's own origin.
    #[track_caller]
    pub fn assert_clean(&self) {
        assert!(!["NaN", "undefined"].iter().any(|word| self.text().contains(word)), "{}", self.text());
        let log = self.post("/se/log", json!({ "type": "browser" }));
        let errors = log
            .as_array()
            .unwrap()
            .iter()
            .filter(|entry| entry["level"] == "SEVERE" && entry["source"] != "network");
        assert_eq!(Vec::from_iter(errors), Vec::<&Value>::new());
        let origins =
            "[...new Set(performance.getEntriesByType('resource').map(entry => new URL(entry.name).origin))]";
        assert_eq!(self.evaluate(origins), json!([self.evaluate("location.origin")]));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let text = json!({ "script": "return document.body.innerText", "args": [] });
            let log = self.0.try_call("POST", "/se/log", &json!({ "type": "browser" }));
            eprintln!("--- the page\n{:?}\n{log:?}", self.0.try_call("POST", "/execute/sync", &text));
        }
        self.0.try_call("DELETE", "", &Value::Null);
    }
}
