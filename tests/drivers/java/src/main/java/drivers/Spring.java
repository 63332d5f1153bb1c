package drivers;

import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.context.ApplicationContext;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.core.KafkaTemplate;

/** The driver for Spring Boot. It is an ordinary listener, to which the starter adds the gate. */
@SpringBootApplication
public class Spring {
    private static String output;
    private final KafkaTemplate<String, String> template;

    public Spring(KafkaTemplate<String, String> template) {
        this.template = template;
    }

    public static void main(String[] arguments) {
        output = arguments[3];
        String[] properties = {
            "--spring.kafka.bootstrap-servers=" + arguments[0],
            "--spring.kafka.consumer.group-id=" + arguments[1],
            "--topic=" + arguments[2],
            "--spring.kafka.consumer.auto-offset-reset=earliest",
            "--spring.main.banner-mode=off",
            "--spring.autoconfigure.exclude=org.springframework.boot.autoconfigure.jdbc.DataSourceAutoConfiguration,"
                    + "org.springframework.boot.jdbc.autoconfigure.DataSourceAutoConfiguration",
            "--spring.kafka.consumer.properties.session.timeout.ms=6000",
            "--spring.kafka.consumer.heartbeat-interval=500ms",
            "--spring.kafka.consumer.properties.metadata.max.age.ms=1000"
        };
        if (System.getenv("DRIVER_BANK") == null) {
            start(Spring.class, properties);
        } else {
            bank.SpringBank.run(arguments[2], properties);
        }
    }

    /** Starts an application. With DRIVER_SPANS, OpenTelemetry is a bean and not global, as in Spring Boot's setup. */
    public static ApplicationContext start(Class<?> configuration, String[] properties) {
        SpringApplication application = new SpringApplication(configuration);
        SpanFile.sdkFromEnv().ifPresent(sdk ->
                application.addInitializers(context -> context.getBeanFactory().registerSingleton("telemetry", sdk)));
        return application.run(properties);
    }

    @KafkaListener(topics = "${topic}")
    public void listen(ConsumerRecord<String, String> record) throws Exception {
        Plain.handle(record, output);
        if (System.getenv("DRIVER_FORWARD") != null) {
            template.send(System.getenv("DRIVER_FORWARD"), "{}").get();
        }
    }
}
