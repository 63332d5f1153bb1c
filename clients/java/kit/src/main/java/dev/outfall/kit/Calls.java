package dev.outfall.kit;

import java.lang.reflect.InvocationHandler;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.lang.reflect.Proxy;
import org.apache.kafka.common.errors.InterruptException;

/**
 * Kafka's interfaces gain and lose methods with each release, so they are wrapped by reflection. One build
 * then serves every version of kafka-clients.
 */
public final class Calls {
    private Calls() {}

    /** An instance of the interface that sends every call to the handler. */
    public static <T> T proxy(Class<T> type, InvocationHandler handler) {
        InvocationHandler withIdentity = (self, method, arguments) -> switch (method.getName()) {
            case "equals" -> self == arguments[0];
            case "hashCode" -> System.identityHashCode(self);
            default -> handler.invoke(self, method, arguments);
        };
        return type.cast(Proxy.newProxyInstance(type.getClassLoader(), new Class<?>[] {type}, withIdentity));
    }

    /** Makes the call on the target, and throws what that throws. */
    public static Object forward(Object target, Method method, Object... arguments) throws Throwable {
        try {
            return method.invoke(target, arguments);
        } catch (InvocationTargetException thrown) {
            throw thrown.getCause();
        }
    }

    static void sleep(long milliseconds) {
        try {
            Thread.sleep(milliseconds);
        } catch (InterruptedException interrupted) {
            throw new InterruptException(interrupted);
        }
    }
}
