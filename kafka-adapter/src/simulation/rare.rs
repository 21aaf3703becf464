macro_rules! paths {
    ($($path:ident),+ $(,)?) => {
        /// What some seed must reach, or the checks would say nothing about it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Rare {
            $($path),+
        }

        impl Rare {
            pub const ALL: &[Self] = &[$(Self::$path),+];
        }
    };
}

paths![
    Parked,
    Loaded,
    LoadSeeks,
    LoadFindsNothing,
    PartitionPaused,
    StragglerStored,
    EntryAheadOfTheCommit,
    EntriesInTwoLogPartitions,
    RestoreSkipsByNotes,
    RestoreWithoutALog,
    RestoreWaitsForOwnWrites,
    CompactedUnderARestore,
    RewrittenUnderARestore,
    TombstoneMissedByARestore,
    TombstoneRefused,
    StoredButUnconfirmed,
    ProducerFull,
    CrashBetweenWrites,
    HandoverUnflushed,
    LateCall,
    LatePut,
    LateTombstone,
    CommitFenced,
    NotesIgnored,
    ResetBack,
    ResetForward,
    KillerFound,
    KillerHoldsKey,
    KeyReleased,
    EntryFinishedInPlace,
    DrainEnded,
    BreakerOpened,
    CleanHandoverChecked,
];
