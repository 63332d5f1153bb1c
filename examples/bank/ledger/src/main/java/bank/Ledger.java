package bank;

import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;

/** Keeps the balance of each account. */
@SpringBootApplication
public class Ledger {
    public static void main(String[] arguments) {
        SpringApplication.run(Ledger.class, arguments);
    }
}
