package dev.outfall.spring;

import dev.outfall.kit.Calls;
import dev.outfall.kit.Gate;
import dev.outfall.kit.GatedConsumer;
import dev.outfall.kit.Routing;
import dev.outfall.kit.Settings;
import dev.outfall.kit.SetupException;
import io.opentelemetry.context.Scope;
import java.util.Collection;
import java.util.Map;
import java.util.Objects;
import java.util.Properties;
import java.util.concurrent.ConcurrentHashMap;
import java.util.stream.Stream;
import org.aopalliance.aop.Advice;
import org.aopalliance.intercept.MethodInterceptor;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.springframework.beans.factory.DisposableBean;
import org.springframework.beans.factory.config.BeanPostProcessor;
import org.springframework.kafka.config.AbstractKafkaListenerContainerFactory;
import org.springframework.kafka.core.ConsumerFactory;
import org.springframework.kafka.core.ProducerFactory;
import org.springframework.kafka.listener.ContainerProperties;

/**
 * Puts the gate beneath each container, in its consumer. A filter in the listener could neither choose the group
 * nor make a record wait, and Kafka swallows an interceptor's exceptions, so that one would fail open.
 */
final class FactoryGates implements BeanPostProcessor, DisposableBean {
    private final Settings settings;
    /** By the baseline's group. */
    private final Map<String, Gate> gates = new ConcurrentHashMap<>();
    /** In a sandbox that is named for one service: the baseline's group for each topic. */
    private final Map<Object, String> readers = new ConcurrentHashMap<>();

    FactoryGates(Settings settings) {
        this.settings = settings;
    }

    @Override
    public Object postProcessBeforeInitialization(Object bean, String name) {
        if (bean instanceof AbstractKafkaListenerContainerFactory<?, ?, ?> factory) {
            gate(factory);
        } else if (bean instanceof ProducerFactory<?, ?> factory) {
            factory.addPostProcessor(Routing::stamping);
        }
        return bean;
    }

    @SuppressWarnings("unchecked")
    private <K, V> void gate(AbstractKafkaListenerContainerFactory<?, K, V> factory) {
        ConsumerFactory<? super K, ? super V> plain = factory.getConsumerFactory();
        factory.setConsumerFactory(Calls.proxy(ConsumerFactory.class, (self, method, arguments) -> {
            if (!method.getName().equals("createConsumer")) {
                return Calls.forward(plain, method, arguments);
            }
            Object[] given = arguments == null ? new Object[0] : arguments;
            // The shorter forms are (suffix), (group, suffix) and (group, prefix, suffix).
            String group = given.length > 1 ? (String) given[0] : null;
            String prefix = given.length > 2 ? (String) given[1] : null;
            String suffix = given.length > 0 ? (String) given[Math.min(given.length, 3) - 1] : null;
            return create(plain, group, prefix, suffix, given.length > 3 ? (Properties) given[3] : null);
        }));
        MethodInterceptor activateBaggage = call -> {
            Object[] arguments = call.getArguments();
            Scope scope = arguments.length > 0 && arguments[0] instanceof ConsumerRecord<?, ?> record ? Routing.scope(record) : Scope.noop();
            try (scope) {
                return call.proceed();
            }
        };
        ContainerProperties properties = factory.getContainerProperties();
        properties.setAdviceChain(Stream.concat(Stream.of(activateBaggage), Stream.of(properties.getAdviceChain())).toArray(Advice[]::new));
    }

    @SuppressWarnings("unchecked")
    private Consumer<?, ?> create(ConsumerFactory<?, ?> factory, String named, String prefix, String suffix, Properties given) {
        Properties overrides = new Properties();
        if (given != null) {
            given.stringPropertyNames().forEach(name -> overrides.put(name, given.getProperty(name)));
            overrides.putAll(given);
        }
        String group = named != null ? named : Objects.toString(factory.getConfigurationProperties().get("group.id"), "");
        Gate gate = gates.computeIfAbsent(group, key -> new Gate(settings, key));
        overrides.putAll(gate.overrides());
        Consumer<?, ?> consumer = GatedConsumer.wrap(factory.createConsumer(overrides.getProperty("group.id"), prefix, suffix, overrides), gate);
        if (gate.sandbox().isEmpty() || settings.service() == null) {
            return consumer;
        }
        return Calls.proxy(Consumer.class, (self, method, arguments) -> {
            if (method.getName().equals("subscribe") && arguments[0] instanceof Collection<?> topics) {
                topics.forEach(topic -> requireOneReader(topic, group));
            }
            return Calls.forward(consumer, method, arguments);
        });
    }

    /** The gate of the listener whose container has this group, which is the baseline's. */
    Gate of(String group) {
        Gate gate = group == null ? null : gates.get(group);
        if (gate == null) {
            throw new IllegalStateException("the inbox was called outside a listener's thread. Use dev.outfall.kit.Inbox there.");
        }
        return gate;
    }

    /** All of a service's listeners share the sandbox's one group, so two of them would split a topic. */
    private void requireOneReader(Object topic, String group) {
        String other = readers.computeIfAbsent(topic, key -> group);
        if (!other.equals(group)) {
            throw new SetupException("the groups \"" + other + "\" and \"" + group + "\" both read \"" + topic
                    + "\", so they are two services. Unset OUTFALL_SERVICE, and create a sandbox of one name for each.");
        }
    }

    @Override
    public void destroy() {
        gates.values().forEach(Gate::close);
    }
}
