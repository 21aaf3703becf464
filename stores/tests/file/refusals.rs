//! Files and paths that cannot be used.

use std::fs;

use super::*;

async fn refusal(store: &File) -> String {
    store.apply(&batch(0..5, 1, COMPLETE)).await.unwrap_err().to_string()
}

fn sample_with(at: usize, bytes: &[u8]) -> Vec<u8> {
    let mut sample = FORMAT_1.to_vec();
    sample[at..at + bytes.len()].copy_from_slice(bytes);
    sample
}

#[tokio::test]
async fn what_is_foreign_later_or_damaged_is_left_untouched_until_it_is_replaced() {
    let (format_at, application_at, index_of_keys_at) = (60, 68, 2 * 4096);
    for (content, complaint) in [
        (b"x".to_vec(), "is not a Steadfast dedup store"),
        (b"name,amount\n".repeat(1000), "is not a Steadfast dedup store"),
        (sample_with(application_at, &[0; 4]), "is not a Steadfast dedup store"),
        (sample_with(format_at, &[0, 0, 0, 2]), "has format 2, from a later Steadfast"),
        (sample_with(format_at, &[0; 4]), "is damaged"),
        (sample_with(0, b"garbage"), "is damaged"),
        (FORMAT_1[..6000].to_vec(), "is damaged"),
        (sample_with(index_of_keys_at, &[0xFF; 4096]), "is damaged"),
    ] {
        let (_folder, path) = place();
        fs::write(&path, &content).unwrap();
        let store = File::new(&path);
        let error = refusal(&store).await;
        assert!(error.contains(complaint) && error.contains("dedup.db"), "{error}");
        assert!(store.apply(&[]).await.is_err() && store.sweep().await.is_err(), "{complaint}");
        assert!(fs::read(&path).unwrap() == content, "{complaint}");
        fs::write(&path, FORMAT_1).unwrap();
        assert_eq!(ask(&store, 0, 1, HOLD).await, Done(None));
    }
}

#[tokio::test]
async fn a_missing_folder_is_named_and_waited_for() {
    let (folder, _) = place();
    let store = File::new(folder.path().join("volume/dedup.db"));
    let error = refusal(&store).await;
    assert!(error.contains("volume/dedup.db is in a folder that does not exist; create"), "{error}");
    fs::create_dir(folder.path().join("volume")).unwrap();
    assert_eq!(ask(&store, 0, 1, COMPLETE).await, Granted);
    assert!(refusal(&File::new(folder.path().join("volume"))).await.contains("give another path"));
}
