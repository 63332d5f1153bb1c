"""Creates, changes and deletes a connector with kafka-connect-py, and fails on any wrong reply.

Usage: manage.py API_URL REQUEST_FILE

REQUEST_FILE holds the JSON body of `POST /connectors`.
"""

import json
import sys
import time
from pathlib import Path

from kafka_connect import KafkaConnect

client, request = KafkaConnect(url=sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
name = request["name"]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, client.get_connector_status(name)
        time.sleep(0.05)


def wait_for_state(state):
    wait_for(lambda: client.get_connector_task_status(name, 0)["state"] == state)


assert client.get_cluster_info()["kafka_cluster_id"]
assert client.list_connector_plugins()[0]["class"] == request["config"]["connector.class"]
assert client.create_connector(request)["name"] == name
wait_for_state("RUNNING")
assert list(client.list_connectors()) == [name]
assert client.list_connector_tasks(name)[0]["id"]["task"] == 0
wait_for(lambda: client.list_connector_topics(name)[name]["topics"])
print(client.list_connector_topics(name))
client.reset_connector_topics(name)
client.pause_connector(name)
wait_for_state("PAUSED")
client.update_connector(name, request["config"] | {"max.batch.size": "10"})
assert client.get_connector_config(name)["max.batch.size"] == "10"
client.resume_connector(name)
wait_for_state("RUNNING")
client.restart_connector(name, include_tasks=True)
client.restart_connector_task(name, 0)
wait_for_state("RUNNING")
client.delete_connector(name)
assert not client.list_connectors()
print("deleted")
