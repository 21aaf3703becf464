//! Makes a test for each broker out of a generic function.

/// A module with the function's name, and in it a test for each `name: runtime, broker, (arguments)`.
macro_rules! variants {
    ($test:ident, $($name:ident: $runtime:ident, $broker:ident, $arguments:tt;)+) => {
        mod $test {
            use $crate::suite::brokers;

            $($crate::suite::variants!(@$runtime $name, super::$test::<brokers::$broker> $arguments);)+
        }
    };
    (@paused $name:ident, $call:expr) => {
        #[tokio::test(start_paused = true)]
        async fn $name() {
            $call.await;
        }
    };
    (@threads $name:ident, $call:expr) => {
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $name() {
            $call.await;
        }
    };
}

macro_rules! on_every_broker {
    ($($test:ident),+ $(,)?) => {$(
        $crate::suite::variants!($test,
            memory: paused, MemoryBroker, ();
            kafka: threads, KafkaFixture, ();
            rabbitmq: threads, AmqpFixture, ();
        );
    )+};
}

macro_rules! on_real_brokers {
    ($($test:ident),+ $(,)?) => {$(
        $crate::suite::variants!($test,
            kafka: threads, KafkaFixture, ();
            rabbitmq: threads, AmqpFixture, ();
        );
    )+};
}

/// The function takes the order.
macro_rules! on_real_brokers_with_and_without_order {
    ($($test:ident),+ $(,)?) => {$(
        $crate::suite::variants!($test,
            kafka_in_key_order: threads, KafkaFixture, (steadfast::Order::Key);
            kafka_unordered: threads, KafkaFixture, (steadfast::Order::None);
            rabbitmq_in_key_order: threads, AmqpFixture, (steadfast::Order::Key);
            rabbitmq_unordered: threads, AmqpFixture, (steadfast::Order::None);
        );
    )+};
}

pub(crate) use {on_every_broker, on_real_brokers, on_real_brokers_with_and_without_order, variants};

pub mod brokers {
    pub use steadfast::testing::MemoryBroker;
    pub use steadfast_tests::{AmqpFixture, KafkaFixture};
}
