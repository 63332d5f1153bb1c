package dev.outfall.spring;

import dev.outfall.kit.Proxies;
import dev.outfall.kit.Gate;
import dev.outfall.kit.GatedConsumer;
import dev.outfall.kit.Routing;
import dev.outfall.kit.Settings;
import dev.outfall.kit.SetupException;
import java.util.Collection;
import java.util.Map;
import java.util.Objects;
import java.util.Properties;
import java.util.concurrent.ConcurrentHashMap;
import java.util.stream.Stream;
import org.aopalliance.aop.Advice;
import org.apache.kafka.clients.consumer.Consumer;
import org.springframework.beans.factory.DisposableBean;
import org.springframework.beans.factory.config.BeanPostProcessor;
import org.springframework.kafka.config.AbstractKafkaListenerContainerFactory;
import org.springframework.kafka.core.ConsumerFactory;
import org.springframework.kafka.core.ProducerFactory;
import org.springframework.kafka.listener.ContainerProperties;
import org.springframework.kafka.support.KafkaUtils;
import org.springframework.util.StringUtils;

/**
 * Adds a gate and a span to the listeners of each container factory, and stamping to each producer factory.
 *
 * <p>The gate wraps the consumer itself, because Spring's other hooks cannot do the job. A record filter can neither
 * choose the consumer group nor make a record wait. Kafka swallows an interceptor's exceptions, so a failing
 * interceptor would let every record through.
 */
final class KafkaFactoryPostProcessor implements BeanPostProcessor, DisposableBean {
    private final Settings settings;
    private final Advice spanAdvice;
    /** The gate for each baseline consumer group. */
    private final Map<String, Gate> gates = new ConcurrentHashMap<>();
    /** The baseline group that reads each topic. It is filled only in a sandbox that has OUTFALL_SERVICE set. */
    private final Map<Object, String> groupByTopic = new ConcurrentHashMap<>();

    KafkaFactoryPostProcessor(Settings settings, Runnable tagOpenTransaction) {
        this.settings = settings;
        spanAdvice = new ListenerSpanAdvice(this::currentGroup, tagOpenTransaction);
    }

    @Override
    public Object postProcessBeforeInitialization(Object bean, String name) {
        if (bean instanceof AbstractKafkaListenerContainerFactory<?, ?, ?> factory) {
            addGate(factory);
        } else if (bean instanceof ProducerFactory<?, ?> factory) {
            factory.addPostProcessor(Routing::stamping);
        }
        return bean;
    }

    @SuppressWarnings("unchecked")
    private <K, V> void addGate(AbstractKafkaListenerContainerFactory<?, K, V> factory) {
        ConsumerFactory<? super K, ? super V> original = factory.getConsumerFactory();
        factory.setConsumerFactory(Proxies.proxy(ConsumerFactory.class, (self, method, arguments) -> {
            if (!method.getName().equals("createConsumer")) {
                return Proxies.forward(original, method, arguments);
            }
            Object[] given = arguments == null ? new Object[0] : arguments;
            // The overloads take (), (suffix), (group, suffix), (group, prefix, suffix), or those three and properties.
            String group = given.length > 1 ? (String) given[0] : null;
            String prefix = given.length > 2 ? (String) given[1] : null;
            String suffix = given.length > 0 ? (String) given[Math.min(given.length, 3) - 1] : null;
            Properties overrides = given.length > 3 ? (Properties) given[3] : null;
            return createGatedConsumer(original, group, prefix, suffix, overrides);
        }));
        ContainerProperties properties = factory.getContainerProperties();
        Stream<Advice> advice = Stream.concat(Stream.of(spanAdvice), Stream.of(properties.getAdviceChain()));
        properties.setAdviceChain(advice.toArray(Advice[]::new));
    }

    @SuppressWarnings("unchecked")
    private Consumer<?, ?> createGatedConsumer(
            ConsumerFactory<?, ?> factory, String requestedGroup, String prefix, String suffix, Properties given) {
        Properties overrides = new Properties();
        if (given != null) {
            // putAll alone would miss the defaults of a Properties object.
            given.stringPropertyNames().forEach(name -> overrides.put(name, given.getProperty(name)));
            overrides.putAll(given);
        }
        String group = requestedGroup != null
                ? requestedGroup
                : Objects.toString(factory.getConfigurationProperties().get("group.id"), "");
        Gate gate = gates.computeIfAbsent(group, key -> new Gate(settings, key));
        Map<String, String> required = gate.overrides(ownClientId(factory, prefix, suffix));
        overrides.putAll(required);
        // Spring's factory ignores a client.id among the overrides, and builds the id from the prefix and the suffix.
        Consumer<?, ?> ungated = required.containsKey("client.id")
                ? factory.createConsumer(gate.group(), required.get("client.id"), null, overrides)
                : factory.createConsumer(gate.group(), prefix, suffix, overrides);
        Consumer<?, ?> consumer = GatedConsumer.wrap(ungated, gate);
        if (gate.sandbox().isEmpty() || settings.service() == null) {
            return consumer;
        }
        return Proxies.proxy(Consumer.class, (self, method, arguments) -> {
            if (method.getName().equals("subscribe") && arguments[0] instanceof Collection<?> topics) {
                topics.forEach(topic -> requireOneReader(topic, group));
            }
            return Proxies.forward(consumer, method, arguments);
        });
    }

    /** Returns the client id that Spring would give the consumer, or null if it would leave that to Kafka. */
    private static String ownClientId(ConsumerFactory<?, ?> factory, String prefix, String suffix) {
        Object start = StringUtils.hasText(prefix) ? prefix : factory.getConfigurationProperties().get("client.id");
        return start == null ? null : start + Objects.requireNonNullElse(suffix, "");
    }

    /** Returns the group that the calling listener thread reads with, which in a sandbox Spring does not know. */
    private String currentGroup() {
        Gate gate = gates.get(Objects.requireNonNullElse(KafkaUtils.getConsumerGroupId(), ""));
        return gate == null ? null : gate.group();
    }

    /** Returns the gate for a listener container's group. Spring knows only the baseline's group, even in a sandbox. */
    Gate gateOf(String group) {
        Gate gate = group == null ? null : gates.get(group);
        if (gate == null) {
            throw new IllegalStateException(
                    "the inbox was called outside a listener's thread. Use dev.outfall.kit.Inbox there.");
        }
        return gate;
    }

    /**
     * Refuses a second baseline group for a topic. In a sandbox, all listeners of a service share one consumer group,
     * so two listeners of one topic would each get only some of its partitions.
     */
    private void requireOneReader(Object topic, String group) {
        String other = groupByTopic.computeIfAbsent(topic, key -> group);
        if (!other.equals(group)) {
            throw new SetupException("the groups \"" + other + "\" and \"" + group + "\" both read \"" + topic
                    + "\", so they are two services. "
                    + "Unset OUTFALL_SERVICE, and create a sandbox with the same name for each.");
        }
    }

    @Override
    public void destroy() {
        gates.values().forEach(Gate::close);
    }
}
