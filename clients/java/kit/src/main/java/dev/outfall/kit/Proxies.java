package dev.outfall.kit;

import java.lang.reflect.InvocationHandler;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.lang.reflect.Proxy;

/**
 * Wraps interfaces by reflection. This class is public only for the Spring Boot starter.
 *
 * <p>Kafka's interfaces gain and lose methods with each release. Reflection lets one build of the kit work with every
 * version of kafka-clients.
 */
public final class Proxies {
    private Proxies() {}

    /** Returns an instance of the interface that sends each call to the handler, except equals and hashCode. */
    public static <T> T proxy(Class<T> type, InvocationHandler handler) {
        InvocationHandler withIdentity = (self, method, arguments) -> switch (method.getName()) {
            case "equals" -> self == arguments[0];
            case "hashCode" -> System.identityHashCode(self);
            default -> handler.invoke(self, method, arguments);
        };
        return type.cast(Proxy.newProxyInstance(type.getClassLoader(), new Class<?>[] {type}, withIdentity));
    }

    /** Calls the method on the target, and throws the target's own exception if it fails. */
    public static Object forward(Object target, Method method, Object... arguments) throws Throwable {
        try {
            return method.invoke(target, arguments);
        } catch (InvocationTargetException thrown) {
            throw thrown.getCause();
        }
    }
}
