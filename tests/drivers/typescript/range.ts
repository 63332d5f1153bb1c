/**
 * Kafka's `range` assignor, for a group whose members all read the same topics.
 *
 * The tests put drivers of several kits into one group. Its members must share an assignor, and no other client has
 * the one that comes with KafkaJS.
 */

import kafkajs, { type PartitionAssigner } from "kafkajs";

const { MemberAssignment, MemberMetadata } = kafkajs.AssignerProtocol;
const NAME = "range";
const VERSION = 0;
const NO_USER_DATA = Buffer.alloc(0);

export const rangeAssigner: PartitionAssigner = ({ cluster }) => ({
  name: NAME,
  version: VERSION,

  protocol: ({ topics }) => ({
    name: NAME,
    metadata: MemberMetadata.encode({ version: VERSION, topics, userData: NO_USER_DATA }),
  }),

  async assign({ members, topics }) {
    const memberIds = members.map((member) => member.memberId).sort();
    return memberIds.map((memberId, place) => {
      const assignment: Record<string, number[]> = {};
      for (const topic of topics) {
        const partitions = cluster.findTopicPartitionMetadata(topic).map((partition) => partition.partitionId);
        assignment[topic] = partitions.filter((id) => Math.floor((id * members.length) / partitions.length) === place);
      }
      const memberAssignment = MemberAssignment.encode({ version: VERSION, assignment, userData: NO_USER_DATA });
      return { memberId, memberAssignment };
    });
  },
});
