# The shared test servers, for `cargo xtask services up` on a machine with a Docker engine.
# Versions and settings mirror xtask/src/servers/definitions/; the ports mirror xtask/src/services/compose.rs.
name: expiry

x-health: &health
  interval: 2s
  timeout: 20s
  retries: 90

services:
  postgres:
    image: postgres:18.6
    command: postgres --max_connections=600 --fsync=on
    environment:
      POSTGRES_PASSWORD: local-test
      POSTGRES_HOST_AUTH_METHOD: password
      POSTGRES_INITDB_ARGS: --encoding=UTF8 --locale=C
    ports: ["127.0.0.1:5442:5432"]
    healthcheck:
      <<: *health
      test: pg_isready --host=127.0.0.1 --username=postgres

  mysql:
    image: mysql:9.6.0
    command: --mysqlx=OFF --max_connections=600 --max_binlog_size=128M --binlog_expire_logs_seconds=600
    environment:
      MYSQL_ALLOW_EMPTY_PASSWORD: "yes"
      MYSQL_DATABASE: expiry
    ports: ["127.0.0.1:3316:3306"]
    healthcheck:
      <<: *health
      test: mysqladmin ping --host=127.0.0.1

  redis:
    image: redis:8.8.0
    command: redis-server --appendonly yes --appendfsync everysec --save "" --notify-keyspace-events Ex
    ports: ["127.0.0.1:6389:6379"]
    healthcheck:
      <<: *health
      test: redis-cli ping | grep PONG

  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_NODE_ID: 1
      KAFKA_LISTENERS: CLIENT://:9192,INTERNAL://127.0.0.1:9193,CONTROLLER://127.0.0.1:9194
      KAFKA_ADVERTISED_LISTENERS: CLIENT://127.0.0.1:9192,INTERNAL://127.0.0.1:9193
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CLIENT:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9194
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 4
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_TRANSACTION_STATE_LOG_NUM_PARTITIONS: 4
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
    ports: ["127.0.0.1:9192:9192"]
    healthcheck:
      <<: *health
      # Each check starts a JVM.
      interval: 15s
      test: /opt/kafka/bin/kafka-topics.sh --bootstrap-server 127.0.0.1:9192 --list

  rocketmq-namesrv:
    image: &rocketmq apache/rocketmq:5.5.1
    command: sh mqnamesrv
    environment:
      JAVA_OPT_EXT: -Xms128m -Xmx128m -Xmn64m
    ports: ["127.0.0.1:9886:9876"]
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/9876"]

  rocketmq:
    image: *rocketmq
    command: sh mqbroker -c /etc/broker.properties
    configs: [{ source: rocketmq-broker, target: /etc/broker.properties }]
    depends_on:
      rocketmq-namesrv: { condition: service_healthy }
    environment:
      NAMESRV_ADDR: rocketmq-namesrv:9876
      JAVA_OPT_EXT: -Xms256m -Xmx1g -Xmn128m
    # The broker advertises this address, so the port must be the same inside and outside.
    ports: ["127.0.0.1:20911:20911"]
    healthcheck:
      <<: *health
      interval: 15s
      test: JAVA_OPT_EXT= sh mqadmin topicRoute -t DefaultCluster | grep 127.0.0.1:20911

configs:
  rocketmq-broker:
    content: |
      brokerName=broker-20911
      brokerIP1=127.0.0.1
      brokerIP2=127.0.0.1
      listenPort=20911
      namesrvAddr=rocketmq-namesrv:9876
      timerEnableRetryUntilSuccess=true
      cleanFileForciblyEnable=false
      popConsumerKVServiceInit=true
      popConsumerKVServiceEnable=true
      mappedFileSizeCommitLog=67108864
      mappedFileSizeTimerLog=10485760
      mappedFileSizeConsumeQueue=600000
      maxHashSlotNum=10000
      maxIndexNum=40000
