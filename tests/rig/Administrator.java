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
 * Changes a broker's ACLs and SCRAM users, so that tests need not start a JVM for each change.
 *
 * <p>Each line of input is one command, with tabs between its words. It is either {@code scram MECHANISM USER PASSWORD}
 * or the arguments for kafka-acls.sh. The program prints "done" once the broker has applied the change.
 */
public final class Administrator {
    private Administrator() {}

    public static void main(String[] arguments) throws Exception {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        PrintStream answers = System.out;
        // AclCommand prints to System.out, which must carry only the answers.
        System.setOut(System.err);
        try (Admin admin = Admin.create(Map.<String, Object>of("bootstrap.servers", arguments[0]))) {
            for (String line = input.readLine(); line != null; line = input.readLine()) {
                String[] words = line.split("\t");
                if (words[0].equals("scram")) {
                    ScramCredentialInfo info = new ScramCredentialInfo(ScramMechanism.fromMechanismName(words[1]), 4096);
                    admin.alterUserScramCredentials(List.of(new UserScramCredentialUpsertion(words[2], info, words[3]))).all().get();
                } else {
                    AclCommand.main(words);
                }
                // A broker applies changes in order. Once it shows this later ACL, it has applied the command too.
                AclBinding marker = new AclBinding(
                        new ResourcePattern(ResourceType.GROUP, UUID.randomUUID().toString(), PatternType.LITERAL),
                        new AccessControlEntry("User:nobody", "*", AclOperation.READ, AclPermissionType.ALLOW));
                admin.createAcls(List.of(marker)).all().get();
                while (admin.describeAcls(marker.toFilter()).values().get().isEmpty()) {
                    Thread.sleep(2);
                }
                answers.println("done");
            }
        }
    }
}
