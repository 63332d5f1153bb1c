<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>dev.outfall</groupId>
  <artifactId>outfall-all</artifactId>
  <version>0.1.0</version>
  <packaging>pom</packaging>
  <modules>
    <module>../../clients/java</module>
    <module>java</module>
  </modules>
  <profiles>
    <profile>
      <id>examples</id>
      <modules>
        <module>../../clients/java/examples/tolerant</module>
      </modules>
    </profile>
  </profiles>
</project>
