/**
 * Keeps the records of aborted Kafka transactions away from a KafkaJS consumer.
 *
 * KafkaJS has a filter for this, but it lets aborted records through in two cases: when the aborted transactions of
 * two producers overlap, and when an aborted record's key is four zero bytes. This module therefore filters each
 * fetch response before KafkaJS does. It marks aborted records as control records, which KafkaJS hides from the
 * handler and commits past.
 */

import { type Broker, type Cluster, type ConsumerConfig, type PartitionAssigner, PartitionAssigners } from "kafkajs";
import { SetupError } from "./errors.js";

/** One partition of a fetch response, as KafkaJS decodes it. */
interface FetchedPartition {
  abortedTransactions: { producerId: string; firstOffset: string }[] | null;
  messages: {
    offset: string;
    key: Buffer | null;
    isControlRecord: boolean;
    batchContext: { producerId: string; inTransaction: boolean };
  }[];
}

// A control record's key has two bytes for its version, and two for its type. The type of an abort marker is 0.
const ABORT_MARKER = Buffer.from([0, 0, 0, 0]);

const filteredBrokers = new WeakSet<Broker>();

/** Returns a copy of a consumer's config with which KafkaJS delivers only committed records. */
export function readCommitted<Config extends Partial<ConsumerConfig>>(config: Config): Config {
  if (config.readUncommitted) {
    throw new SetupError("readUncommitted must be false, or aborted events are handled. Remove it.");
  }
  // A partition assigner is the only extension to which KafkaJS passes the consumer's connections.
  const [first = PartitionAssigners.roundRobin, ...others] = config.partitionAssigners ?? [];
  const filtering: PartitionAssigner = (parts) => {
    filterFetchesOf(parts.cluster);
    return first(parts);
  };
  return { ...config, partitionAssigners: [filtering, ...others] };
}

function filterFetchesOf(cluster: Cluster): void {
  const findBroker = cluster.findBroker.bind(cluster);
  cluster.findBroker = async (node) => {
    const broker = await findBroker(node);
    if (!filteredBrokers.has(broker)) {
      filteredBrokers.add(broker);
      const fetch = broker.fetch.bind(broker);
      broker.fetch = async (request) => {
        const response: { responses: { partitions: FetchedPartition[] }[] } = await fetch(request);
        response.responses.flatMap((topic) => topic.partitions).forEach(hideAborted);
        return response;
      };
    }
    return broker;
  };
}

/** A record is aborted if it lies between the first offset of its producer's aborted transaction and the marker. */
function hideAborted(partition: FetchedPartition): void {
  if (!partition.abortedTransactions?.length) {
    return;
  }
  // The transaction that starts first is at the end of this list.
  const upcoming = partition.abortedTransactions
    .map(({ producerId, firstOffset }) => ({ producerId, firstOffset: BigInt(firstOffset) }))
    .sort((one, other) => Number(other.firstOffset - one.firstOffset));
  const abortingProducers = new Set<string>();
  for (const message of partition.messages) {
    const offset = BigInt(message.offset);
    for (let next = upcoming.at(-1); next && next.firstOffset <= offset; next = upcoming.at(-1)) {
      abortingProducers.add(next.producerId);
      upcoming.pop();
    }
    const { producerId, inTransaction } = message.batchContext;
    if (message.isControlRecord) {
      if (message.key?.equals(ABORT_MARKER)) {
        abortingProducers.delete(producerId);
      }
    } else if (inTransaction && abortingProducers.has(producerId)) {
      message.isControlRecord = true;
    }
  }
  partition.abortedTransactions = [];
}
