import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.ScramCredentialInfo;
import org.apache.kafka.clients.admin.ScramMechanism;
import org.apache.kafka.clients.admin.UserScramCredentialUpsertion;
import org.apache.kafka.common.acl.AccessControlEntry;
import org.apache.kafka.common.acl.AclBinding;
import org.apache.kafka.common.acl.AclOperation;
import org.apache.kafka.common.acl.AclPermissionType;
import org.apache.kafka.common.resource.PatternType;
import org.apache.kafka.common.resource.ResourcePattern;
import org.apache.kafka.common.resource.ResourceType;
import org.apache.kafka.tools.AclCommand;

/**
 * Saves starting a JVM for each change. A line of words with tabs between them is `scram`, a mechanism,
 * a user and a password, or else arguments for kafka-acls.sh. It is answered once the broker has the change.
 */
public final class Administrator {
    private Administrator() {}

    public static void main(String[] arguments) throws Exception {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        PrintStream answers = System.out;
        System.setOut(System.err);
        try (Admin admin = Admin.create(Map.<String, Object>of("bootstrap.servers", arguments[0]))) {
            for (String line = input.readLine(); line != null; line = input.readLine()) {
                String[] words = line.split("\t");
                if (words[0].equals("scram")) {
                    ScramCredentialInfo kind = new ScramCredentialInfo(ScramMechanism.fromMechanismName(words[1]), 4096);
                    admin.alterUserScramCredentials(List.of(new UserScramCredentialUpsertion(words[2], kind, words[3]))).all().get();
                } else {
                    AclCommand.main(words);
                }
                // A broker applies changes in order, so once it has a later one it has that one.
                AclBinding later = new AclBinding(
                        new ResourcePattern(ResourceType.GROUP, UUID.randomUUID().toString(), PatternType.LITERAL),
                        new AccessControlEntry("User:nobody", "*", AclOperation.READ, AclPermissionType.ALLOW));
                admin.createAcls(List.of(later)).all().get();
                while (admin.describeAcls(later.toFilter()).values().get().isEmpty()) {
                    Thread.sleep(2);
                }
                answers.println("done");
            }
        }
    }
}
