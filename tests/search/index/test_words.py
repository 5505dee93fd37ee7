import pytest

from caem_jax.search.index.words import normalised, places


def is_said(phrase, text):
    return bool(places([normalised(phrase)], normalised(text), [(0, 1)]))


@pytest.mark.parametrize(
    ("phrase", "text"),
    [
        ("ΛΙΜΑΝΙ ΜΑΣ", "το λιμάνι μας"),
        ("теплое", "Тёплое пальто"),
        ("lodz", "w Łódź"),
        ("strasse", "Die Straße"),
        ("istanbul kapi", "İSTANBUL kapı"),
        ("duong viet", "Đường Việt"),
        ("ＮＨＫ", "nhkのニュース"),
        ("ｶﾞｽ", "ガスが出る"),
        ("서울", "서울에서"),
        ("KBS", "KBS에서"),
        ("المدرسة", "إِلَى المَدْرَسَةِ"),
        ("احمد", "أحـــمد"),
        ("كتاب", "کتاب"),
        ("שלום", "שָׁלוֹם"),
        ("जरूर", "ज़रूर"),
        ("2024", "عام ٢٠٢٤"),
        ("ไม่", "ฉันไม่รู้"),
        ("ລາວ", "ພາສາລາວ"),
        ("harbour", "har\u00adbour™"),
    ],
)
def test_what_people_leave_out_or_type_otherwise_does_not_count(phrase, text):
    assert is_said(phrase, text) and is_said(normalised(phrase), normalised(text))


@pytest.mark.parametrize(
    ("phrase", "text"),
    [
        ("दाल", "दिल"),
        ("कम", "काम"),
        ("பல", "பால்"),
        ("мой", "мои"),
        ("カス", "ガス"),
        ("ไม", "ไม่"),
        ("서울", "어서 울어"),
        ("car", "a cart and a scar"),
    ],
)
def test_marks_that_make_a_word_count(phrase, text):
    assert not is_said(phrase, text)
