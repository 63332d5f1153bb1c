package servers;

import jakarta.persistence.Entity;
import jakarta.persistence.Id;
import jakarta.persistence.Table;
import java.util.UUID;

/** An outbox event as an application with an ORM maps it. */
@Entity
@Table(schema = "outfall", name = "outbox")
class OutboxRow {
    @Id
    UUID id = UUID.randomUUID();
    String aggregatetype = "invoice";
    String aggregateid;

    OutboxRow() {}

    OutboxRow(String aggregateid) {
        this.aggregateid = aggregateid;
    }
}
