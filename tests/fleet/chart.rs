//! Renders the Helm chart, and starts real processes with the arguments, variables and files that it gives to each container.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use crate::rig::*;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/helm/outfall");
const TOKEN: &str = "0123456789abcdef0123456789abcdef";

/// The chart's resources, for a release called `demo`.
struct Release(Vec<Value>);

impl Release {
    fn render(values: &Value) -> Release {
        let path = new_folder("helm").join("values.json");
        std::fs::write(&path, values.to_string()).unwrap();
        run(servers().args(["helm", "lint", "--strict", CHART, "--values"]).arg(&path));
        let text = run(servers().args(["helm", "template", "demo", CHART, "--values"]).arg(&path));
        Release(serde_saphyr::from_multiple(&text).unwrap())
    }

    #[track_caller]
    fn find(&self, kind: &str, name: &str) -> &Value {
        self.0.iter().find(|it| it["kind"] == kind && it["metadata"]["name"] == name).unwrap()
    }

    /// The entries of a ConfigMap or a Secret.
    fn entries(&self, kind: &str, name: &Value) -> Vec<(String, String)> {
        let resource = self.find(kind, name.as_str().unwrap());
        let data = resource[if kind == "Secret" { "stringData" } else { "data" }].as_object();
        data.into_iter()
            .flatten()
            .map(|(key, value)| (key.clone(), value.as_str().unwrap().to_owned()))
            .collect()
    }

    /// Starts the Deployment's container, with a folder in place of its root and a free port of loopback in place of its own.
    /// Returns once its probes pass.
    fn start_pod(&self, deployment: &str) -> (Bridge, PathBuf) {
        let pod = &self.find("Deployment", deployment)["spec"]["template"]["spec"];
        let container = &pod["containers"][0];
        let root = new_folder("pod");
        let listen = format!("127.0.0.1:{}", free_port());
        let localize = |text: &str| {
            let address = format!("0.0.0.0:{}", container["ports"][0]["containerPort"]);
            text.replace("/etc/outfall", &format!("{}/etc/outfall", root.display()))
                .replace(&address, &listen)
        };
        for mount in list(&container["volumeMounts"]) {
            let volume = list(&pod["volumes"]).iter().find(|volume| volume["name"] == mount["name"]).unwrap();
            let folder = root.join(&mount["mountPath"].as_str().unwrap()[1..]);
            std::fs::create_dir_all(&folder).unwrap();
            for (kind, name) in
                [("ConfigMap", &volume["configMap"]["name"]), ("Secret", &volume["secret"]["secretName"])]
            {
                for (file, text) in if name.is_null() { Vec::new() } else { self.entries(kind, name) } {
                    std::fs::write(folder.join(file), localize(&text)).unwrap();
                }
            }
        }
        let mut command = outfall();
        command.args(list(&container["args"]).iter().map(|argument| localize(argument.as_str().unwrap())));
        for variable in list(&container["env"]) {
            let secret = &variable["valueFrom"]["secretKeyRef"];
            let value = match variable["value"].as_str() {
                Some(value) => localize(value),
                None if secret.is_null() => root.file_name().unwrap().display().to_string(),
                None => {
                    self.entries("Secret", &secret["name"])
                        .into_iter()
                        .find(|(key, _)| secret["key"] == **key)
                        .unwrap()
                        .1
                }
            };
            command.env(variable["name"].as_str().unwrap(), value);
        }
        let mut bridge = Bridge::spawn(&mut command);
        bridge.listen.clone_from(&listen);
        for probe in ["livenessProbe", "readinessProbe"] {
            let path = container[probe]["httpGet"]["path"].as_str().unwrap();
            wait_for(probe, || bridge.get(path).is_some_and(|(code, _)| code == 200));
        }
        (bridge, root)
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[test]
fn the_charts_workers_share_its_connectors_and_its_route_map_serves() {
    let mut fleet = Fleet::new(2);
    let url = fleet.rig.pg.url();
    let file = |index| fleet.file(index).replace(&url, "${file:/etc/outfall/secrets/shop-url}");
    let release = Release::render(&json!({
        "brokers": fleet.rig.file.brokers,
        "connectorsTopic": fleet.shared_topic(),
        "connectors": { fleet.name(0) + ".toml": file(0), fleet.name(1) + ".toml": file(1) },
        "secrets": { "values": { "token": TOKEN, "shop-url": url, "routes-database": url } },
        "routeMap": { "enabled": true },
    }));
    for _ in 0..release.find("Deployment", "demo-outfall")["spec"]["replicas"].as_u64().unwrap() {
        let (bridge, folder) = release.start_pod("demo-outfall");
        assert_eq!(bridge.get("/status").unwrap().0, 401);
        let request = format!("GET /status HTTP/1.0\r\nauthorization: Bearer {TOKEN}\r\n\r\n");
        assert_eq!(bridge.send(&request).unwrap().0, 200);
        fleet.workers.push(FleetWorker { bridge, folder });
    }
    fleet.start_writing(Duration::from_millis(100));
    fleet.wait_until_settled();
    fleet.assert_exactly_once();
    release.start_pod("demo-outfall-routes");
}

#[test]
fn the_chart_has_the_alerts_the_dashboard_and_a_memory_limit_that_grows_with_its_connectors() {
    let connectors = |count: usize| Value::from_iter((0..count).map(|index| (format!("c{index}.toml"), "")));
    let values = |count| {
        json!({
            "brokers": "kafka:9092", "connectors": connectors(count), "secrets": { "existing": "mine" },
            "monitoring": { "serviceMonitor": true, "rules": true, "dashboard": true },
        })
    };
    let release = Release::render(&values(1));
    let read =
        |path: &str| std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap();
    let alerts: Value = serde_saphyr::from_str(&read("alerts/outfall.yml")).unwrap();
    assert_eq!(release.find("PrometheusRule", "demo-outfall")["spec"], alerts);
    let [(_, dashboard)] = &release.entries("ConfigMap", &json!("demo-outfall-dashboard"))[..] else {
        panic!("one dashboard")
    };
    assert_eq!(dashboard.trim(), read("deploy/grafana.json").trim());
    let labels = &release.find("Deployment", "demo-outfall")["spec"]["template"]["metadata"]["labels"];
    for (kind, pointer) in [
        ("Service", "/spec/selector"),
        ("PodDisruptionBudget", "/spec/selector/matchLabels"),
        ("ServiceMonitor", "/spec/selector/matchLabels"),
    ] {
        assert_eq!(release.find(kind, "demo-outfall").pointer(pointer).unwrap(), labels, "{kind}");
    }

    let limit = |release: &Release| {
        let container =
            &release.find("Deployment", "demo-outfall")["spec"]["template"]["spec"]["containers"][0];
        container["resources"]["limits"]["memory"]
            .as_str()
            .unwrap()
            .trim_end_matches("Mi")
            .parse::<u32>()
            .unwrap()
    };
    assert!(limit(&Release::render(&values(100))) > limit(&release) + 99);
}
