"""Creates or deletes topics on KAFKA_BROKERS: python topics.py create|delete TOPIC..."""

import os
import sys

from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

action, *topics = sys.argv[1:]
admin = AdminClient({"bootstrap.servers": os.environ["KAFKA_BROKERS"]})
if action == "create":
    results = admin.create_topics([NewTopic(topic, num_partitions=3) for topic in topics], request_timeout=60)
else:
    existing = admin.list_topics(timeout=60).topics
    results = admin.delete_topics([topic for topic in topics if topic in existing], request_timeout=60)
for result in results.values():
    result.result()
