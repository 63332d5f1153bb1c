<?xml version="1.0" encoding="UTF-8"?>
<!-- Builds the ledger together with Outfall's Java kit, so that the kit need not be installed first. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>bank</groupId>
  <artifactId>bank</artifactId>
  <version>1.0.0</version>
  <packaging>pom</packaging>
  <modules>
    <module>../../clients/java</module>
    <module>ledger</module>
  </modules>
</project>
