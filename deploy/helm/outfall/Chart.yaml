apiVersion: v2
name: outfall
description: Publishes Postgres outboxes and tables to Kafka, exactly once
type: application
version: 0.1.0
appVersion: "0.1.0"
