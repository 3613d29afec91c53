//! The English names of Whisper's languages.

/// Each code with a name that transformers takes for it.
const NAMES: &str = "\
    af=afrikaans am=amharic ar=arabic as=assamese az=azerbaijani ba=bashkir be=belarusian bg=bulgarian bn=bengali \
    bo=tibetan br=breton bs=bosnian ca=catalan ca=valencian cs=czech cy=welsh da=danish de=german el=greek \
    en=english es=castilian es=spanish et=estonian eu=basque fa=persian fi=finnish fo=faroese fr=french gl=galician \
    gu=gujarati ha=hausa haw=hawaiian he=hebrew hi=hindi hr=croatian ht=haitian ht=haitian_creole hu=hungarian \
    hy=armenian id=indonesian is=icelandic it=italian ja=japanese jw=javanese ka=georgian kk=kazakh km=khmer \
    kn=kannada ko=korean la=latin lb=letzeburgesch lb=luxembourgish ln=lingala lo=lao lt=lithuanian lv=latvian \
    mg=malagasy mi=maori mk=macedonian ml=malayalam mn=mongolian mr=marathi ms=malay mt=maltese my=burmese \
    my=myanmar ne=nepali nl=dutch nl=flemish nn=nynorsk no=norwegian oc=occitan pa=panjabi pa=punjabi pl=polish \
    ps=pashto ps=pushto pt=portuguese ro=moldavian ro=moldovan ro=romanian ru=russian sa=sanskrit sd=sindhi \
    si=sinhala si=sinhalese sk=slovak sl=slovenian sn=shona so=somali sq=albanian sr=serbian su=sundanese sv=swedish \
    sw=swahili ta=tamil te=telugu tg=tajik th=thai tk=turkmen tl=tagalog tr=turkish tt=tatar uk=ukrainian ur=urdu \
    uz=uzbek vi=vietnamese yi=yiddish yo=yoruba yue=cantonese zh=chinese zh=mandarin";

/// The code of `language`, which is a code such as `fr`, a name such as `French` or a token such as `<|fr|>`.
pub fn code(language: &str) -> String {
    let language = language.trim_start_matches("<|").trim_end_matches("|>").to_lowercase().replace(' ', "_");
    let named = NAMES.split(' ').filter_map(|pair| pair.split_once('=')).find(|pair| pair.1 == language);
    named.map_or(language, |pair| pair.0.to_owned())
}
